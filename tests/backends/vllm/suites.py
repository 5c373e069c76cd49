from tests.backends.environments import Environment
from tests.backends.suite import Suite
from tests.backends.vllm import cpu_kernels

VLLM = Environment(
    "vllm",
    {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_LOGGING_LEVEL": "WARNING"},
    cpu_kernels.compile_into,
)

SUITES = [
    Suite("vllm-conformance", VLLM, ["tests/conformance", "--target=tests.backends.vllm.target"]),
    Suite("vllm", VLLM, ["tests/backends/vllm"]),
]
