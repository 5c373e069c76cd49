"""Turns the CUDA wheel of vLLM 0.7.3 into a CPU build whose native code is `kernels`."""

_KERNELS = "tests.backends.vllm_releases.kernels"
_STAND_INS = {
    "vllm/_C.py": f"import {_KERNELS}",
    "intel_extension_for_pytorch/__init__.py": f"from {_KERNELS} import Collectives as distributed",
    "intel_extension_for_pytorch/llm/modules.py": f"from {_KERNELS} import PagedAttention",
}


def convert(folder, variables):
    for library in (folder / "vllm").rglob("*.so"):
        library.unlink()
    for name, text in _STAND_INS.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    metadata = next(folder.glob("vllm-*.dist-info")) / "METADATA"  # vLLM finds its platform from its version
    metadata.write_text(metadata.read_text().replace("\nVersion: 0.7.3\n", "\nVersion: 0.7.3+cpu\n"))
