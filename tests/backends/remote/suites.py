from tests.backends.suite import Suite

SUITES = [
    Suite("remote", None, ["tests/backends/remote"]),
    Suite("remote-conformance", None, ["tests/conformance", "--target=tests.backends.remote.target"]),
]
