from tests.backends.suite import NATIVE, Suite

_SOURCE = (NATIVE, "swiftlite/__init__.py", "swiftlite/integrations/", "swiftlite/rollout/", "swiftlite/server/")

SUITES = [Suite("trl", None, ["tests/backends/trl"], _SOURCE)]
