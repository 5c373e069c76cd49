from tests.backends.suite import VLLM_BACKEND, Suite
from tests.backends.vllm.suites import VLLM

SUITES = [Suite("ascend", VLLM, ["tests/backends/ascend"], (VLLM_BACKEND,))]
