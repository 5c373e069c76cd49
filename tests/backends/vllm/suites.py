from tests.backends.environments import Environment
from tests.backends.suite import VLLM_BACKEND, Suite
from tests.backends.vllm import cpu_kernels

VLLM = Environment(
    "vllm",
    {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_LOGGING_LEVEL": "WARNING"},
    cpu_kernels.compile_into,
)
COVERS = (VLLM_BACKEND,)
# These reach vLLM through a command, a trainer or ms-swift's names. The commands set some of its options themselves.
_FROM_ABOVE = [f"tests/backends/vllm/test_{name}.py" for name in ("commands", "compat", "training")]


def conformance(name, target, *files):
    paths = [f"tests/conformance/{file}" for file in files]
    return Suite(name, VLLM, [*paths, f"--target=tests.backends.vllm.{target}"], COVERS)


SUITES = [
    Suite("vllm", VLLM, ["tests/backends/vllm", *(f"--ignore={file}" for file in _FROM_ABOVE)], COVERS),
    Suite("vllm-integrations", VLLM, _FROM_ABOVE, (*COVERS, "swiftlite/cli/engines.py")),
    conformance("vllm-conformance", "target", ""),
    conformance("vllm-in-worker", "target_in_worker", "test_updates.py", "test_adapters.py"),
    conformance("vllm-as-on-gpu", "target_as_on_gpu", "test_sleep.py", "test_stopping.py", "test_updates.py"),
]
