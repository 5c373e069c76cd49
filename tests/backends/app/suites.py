from tests.backends.suite import Suite

SUITES = [Suite("app", None, ["tests/backends/app"])]
