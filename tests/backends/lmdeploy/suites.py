from tests.backends.environments import Environment
from tests.backends.suite import Suite

LATEST = Environment("lmdeploy")

SUITES = [
    Suite("lmdeploy-conformance", LATEST, ["tests/conformance", "--target=tests.backends.lmdeploy.target"]),
]
