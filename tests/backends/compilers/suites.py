from tests.backends.suite import NATIVE, Suite

SUITES = [Suite("compilers", None, ["tests/backends/compilers"], (NATIVE,))]
