from tests.backends.suite import SWIFTLITE, Suite

SUITES = [Suite("cli", None, ["tests/backends/cli"], (SWIFTLITE,))]
