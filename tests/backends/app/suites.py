from tests.backends.suite import SWIFTLITE, Suite

SUITES = [Suite("app", None, ["tests/backends/app"], (SWIFTLITE,))]
