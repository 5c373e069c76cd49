from tests.backends.suite import Suite

SUITES = [Suite("server", None, ["tests/backends/server"])]
