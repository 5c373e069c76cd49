from tests.backends.suite import Suite

SUITES = [Suite("xllm", None, ["tests/conformance", "tests/backends/xllm", "--target=tests.backends.xllm.target"])]
