from tests.backends.suite import Suite
from tests.backends.vllm.suites import VLLM

SUITES = [Suite("ascend", VLLM, ["tests/backends/ascend"])]
