from tests.backends.suite import NATIVE, Suite

SUITES = [
    Suite("executors", None, ["tests/backends/executors"], (NATIVE,)),
    Suite("ray-conformance", None, ["tests/conformance", "--target=tests.backends.executors.target_ray"], (NATIVE,)),
]
