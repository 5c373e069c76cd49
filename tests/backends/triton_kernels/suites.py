from tests.backends.environments import Environment
from tests.backends.suite import Suite

HERE = "tests/backends/triton_kernels"

SUITES = [
    Suite("triton-interpreted", Environment("triton", {"TRITON_INTERPRET": "1"}), [f"{HERE}/test_interpreted.py"]),
    Suite("triton-compiled", Environment("triton"), [f"{HERE}/test_compiled.py"]),
]
