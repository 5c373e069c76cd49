from tests.backends.environments import Environment
from tests.backends.sglang import cpu_build
from tests.backends.suite import Suite

SGLANG = Environment("sglang", {"TORCHDYNAMO_DISABLE": "1"}, cpu_build.finish)

# Each of these would start an engine of its own, for what the front does alike on every backend.
_OF_THE_FRONT = (
    *("checkpoint_defaults", "callers_state", "every_eos_id", "context_is_the_limit", "reads_lazily"),
    *("close_reaches_every_waiter", "missing_model"),
)

SUITES = [
    Suite("sglang", SGLANG, ["tests/backends/sglang"]),
    Suite(
        "sglang-conformance",
        SGLANG,
        ["tests/conformance", "--target=tests.backends.sglang.target", f"-k=not ({' or '.join(_OF_THE_FRONT)})"],
    ),
]
