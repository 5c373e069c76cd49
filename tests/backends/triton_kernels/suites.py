from tests.backends.environments import Environment
from tests.backends.suite import NATIVE, Suite

HERE = "tests/backends/triton_kernels"
INTERPRETED = Environment("triton", {"TRITON_INTERPRET": "1"})

SUITES = [
    Suite("triton-interpreted", INTERPRETED, [f"{HERE}/test_interpreted.py"], (NATIVE,)),
    Suite("triton-compiled", Environment("triton"), [f"{HERE}/test_compiled.py"], (NATIVE,)),
]
