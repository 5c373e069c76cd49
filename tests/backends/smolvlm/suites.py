from tests.backends.suite import Suite

SUITES = [Suite("smolvlm", None, ["tests/backends/smolvlm"])]
