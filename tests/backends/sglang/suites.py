from pathlib import Path

from tests.backends.environments import Environment
from tests.backends.sglang import cpu_build
from tests.backends.suite import SGLANG_BACKEND, Suite

STAND_INS = Path(__file__).with_name("stand_ins")
SGLANG = Environment("sglang", {"TORCHDYNAMO_DISABLE": "1", "PYTHONPATH": str(STAND_INS)}, cpu_build.finish)
COVERS = (SGLANG_BACKEND,)

# Each of these would start SGLang again, which is slow, for what our engine does alike on every backend.
_LEFT_OUT = (
    *("checkpoint_defaults", "callers_state", "every_eos_id", "context_is_the_limit"),
    *("close_reaches_every_waiter", "missing_model"),
)
_CONFORMANCE = ["tests/conformance", "--target=tests.backends.sglang.target", f"-k=not ({' or '.join(_LEFT_OUT)})"]

SUITES = [
    Suite("sglang", SGLANG, ["tests/backends/sglang"], COVERS),
    Suite("sglang-conformance", SGLANG, _CONFORMANCE, COVERS),
]
