"""vLLM's wheel has kernels for CUDA only, so those for an x86 CPU are compiled from its source release.

oneDNN is left out, because vLLM's build would fetch it. Linear layers then run on torch's own matmul. On x86
vLLM also wants a Triton for CPUs that is not on PyPI, so it gets the model runner that it uses on other CPUs.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from tests.backends.environments import pip

_LIBRARIES = ("_C_AVX2", "_C_AVX512", "_C")  # vLLM imports one, by what the CPU has
_RUNNER_KERNELS = ["csrc/cpu/block_table.cpp", "csrc/cpu/input_batch.cpp"]


def compile_into(folder, variables):
    version = next(folder.glob("vllm-*.dist-info")).name.removeprefix("vllm-").removesuffix(".dist-info")
    with tempfile.TemporaryDirectory() as work:
        library = _compile(_source_release(version, Path(work), variables))
        for name in _LIBRARIES:
            shutil.copy(library, folder / "vllm" / f"{name}.abi3.so")
    _allow_x86_without_triton(folder / "vllm/platforms/cpu.py")
    # torchvision's own operators need CUDA. Only its transforms are used, and this file would not import without them.
    (folder / "torchvision" / "_meta_registrations.py").write_text("")


def _allow_x86_without_triton(platform):
    text = platform.read_text()
    for condition, replacement in {
        "cls.get_cpu_architecture() == CpuArchEnum.X86 and not HAS_TRITON": "False",
        "not HAS_TRITON and cls.get_cpu_architecture() != CpuArchEnum.X86": "not HAS_TRITON",
    }.items():
        assert text.count(condition) == 1, condition
        text = text.replace(condition, replacement)
    platform.write_text(text)


def _source_release(version, work, variables):
    only_metadata = variables | {"VLLM_VERSION_OVERRIDE": version, "VLLM_TARGET_DEVICE": "empty"}
    options = ["--no-deps", "--no-build-isolation", "--no-binary=vllm"]
    pip("download", *options, "--dest", work, f"vllm=={version}", env=only_metadata)
    with tarfile.open(next(work.glob("*.tar.gz"))) as archive:
        archive.extractall(work, filter="data")
    return work / f"vllm-{version}"


def _compile(source):
    def run(*command):
        subprocess.run([*map(str, command)], cwd=source, check=True)

    subprocess.run([sys.executable, "generate_cpu_attn_dispatch.py"], cwd=source / "csrc/cpu", check=True)
    bindings = source / "csrc/cpu/torch_bindings.cpp"
    onednn_guard = r"(?m)^(#if defined\(__AVX512F__\) \|\|) defined\(__AVX2__\)(?= \|\| *\\$)"
    bindings.write_text(re.sub(onednn_guard, r"\1 0", bindings.read_text()))
    listed = re.search(r"set\(VLLM_EXT_SRC_AVX2(.*?)\)", (source / "cmake/cpu_extension.cmake").read_text(), re.S)[1]
    files = [file for file in re.findall(r'csrc/[^"]+', listed) if "dnnl" not in file] + _RUNNER_KERNELS

    torch = Path(find_spec("torch").origin).parent
    includes = [sysconfig.get_path("include"), torch / "include", torch / "include/torch/csrc/api/include"]
    compiler = [
        *("g++", "-std=gnu++20", "-O2", "-w", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-Icsrc"),
        *("-DNDEBUG", "-DPy_LIMITED_API=3"),
        *("-DVLLM_CPU_EXTENSION", "-DVLLM_STANDALONE_CPU_MRV2", "-DVLLM_NUMA_DISABLED"),
        *(f"-isystem{include}" for include in includes),
    ]
    (source / "common.h").write_text("#include <torch/all.h>\n")  # parsed once, which halves the time
    run(*compiler, "-x", "c++-header", "common.h")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda file: run(*compiler, "-include", "common.h", "-c", file, "-o", f"{file}.o"), files))
    linked = [f"-L{torch / 'lib'}", "-ltorch", "-ltorch_cpu", "-lc10"]
    run("g++", "-shared", "-s", "-fopenmp", *(f"{file}.o" for file in files), *linked, "-o", "kernels.so")
    return source / "kernels.so"
