from tests.backends.suite import Suite

SUITES = [Suite("distributed", None, ["tests/backends/distributed"])]
