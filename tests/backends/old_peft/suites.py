from tests.backends.environments import Environment
from tests.backends.suite import Suite

FILES = [
    "tests/weights/test_peft.py",
    "tests/weights/test_peft_folders.py",
    "tests/conformance/test_adapters.py",
    "tests/backends/old_peft",
]
# That peft cannot make the last two, and `test_scaled_embedding.py` has what becomes of the first.
NEWER_FEATURES = "(scaled and test_peft) or fused_experts or newer"

SUITES = [Suite("peft-0.14", Environment("peft-0.14"), [*FILES, "-k", f"not ({NEWER_FEATURES})"])]
