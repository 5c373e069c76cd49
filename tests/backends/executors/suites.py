from tests.backends.suite import Suite

SUITES = [
    Suite("executors", None, ["tests/backends/executors"]),
    Suite("ray-conformance", None, ["tests/conformance", "--target=tests.backends.executors.target_ray"]),
]
