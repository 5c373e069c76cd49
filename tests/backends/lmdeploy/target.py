"""LMDeploy's PyTorch engine. cpu_engine.py says what is faked."""

from swiftlite import Capability
from tests.backends.lmdeploy import cpu_engine
from tests.conformance.targets import CONSTRAINTS, CORE, TRAINER_OPTIONS, Target

cpu_engine.install()

# Small blocks and chunks, so that the suite's prompts span several of each.
OPTIONS = {"engine": "pytorch", "block_size": 16, "max_prefill_token_num": 256, "enable_prefix_caching": True}

TARGETS = [
    Target(
        "lmdeploy",
        CORE | TRAINER_OPTIONS | CONSTRAINTS | {Capability.REASONING_BUDGET, Capability.SLEEP},
        options=OPTIONS,
        vision_kinds=("llava", "qwen2_vl", "qwen2_5_vl"),
    )
]
