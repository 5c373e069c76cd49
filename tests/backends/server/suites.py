from tests.backends.environments import Environment
from tests.backends.suite import Suite

SUITES = [Suite("server", Environment("server"), ["tests/backends/server"])]
