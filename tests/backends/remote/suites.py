from tests.backends.suite import SWIFTLITE, Suite

SUITES = [
    Suite("remote", None, ["tests/backends/remote"], (SWIFTLITE,)),
    Suite("remote-conformance", None, ["tests/conformance", "--target=tests.backends.remote.target"]),
]
