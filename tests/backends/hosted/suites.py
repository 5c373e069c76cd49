from tests.backends.suite import Suite

SUITES = [
    Suite("hosted", None, ["tests/backends/hosted"]),
    Suite("ray-conformance", None, ["tests/conformance", "--target=tests.backends.hosted.target_ray"]),
]
