from tests.backends.suite import XLLM_BACKEND, Suite

ARGUMENTS = ["tests/conformance", "tests/backends/xllm", "--target=tests.backends.xllm.target"]

SUITES = [Suite("xllm", None, ARGUMENTS, (XLLM_BACKEND,))]
