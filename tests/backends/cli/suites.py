from tests.backends.suite import Suite

SUITES = [Suite("cli", None, ["tests/backends/cli"])]
