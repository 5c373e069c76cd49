from tests.backends.environments import Environment
from tests.backends.suite import NATIVE, Suite

HERE = "tests/backends/triton_kernels"
KERNELS = ["", "delta_rule_", "fusions_", "invariant_", "sampling_"]
INTERPRETED = Environment("triton", {"TRITON_INTERPRET": "1"})

SUITES = [
    Suite(
        "triton-interpreted",
        INTERPRETED,
        [f"{HERE}/test_{name}interpreted.py" for name in (*KERNELS, "splits_")],
        (NATIVE,),
    ),
    Suite("triton-compiled", Environment("triton"), [f"{HERE}/test_{name}compiled.py" for name in KERNELS], (NATIVE,)),
]
