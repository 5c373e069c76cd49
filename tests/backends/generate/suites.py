from tests.backends.suite import Suite

SUITES = [Suite("generate", None, ["tests/backends/generate"])]
