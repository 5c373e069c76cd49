"""xLLM's stand-in, in the child process that the real one gets."""

import sys
from pathlib import Path

from swiftlite import Capability
from tests.conformance.targets import CORE, Target
from tests.support import models

sys.path.append(str(Path(__file__).with_name("stand_in")))
models.HEAD_DIM = 128

REQUIRED = CORE - {Capability.STREAMING, Capability.ABORT, Capability.SEED, Capability.SCORE} | {Capability.SLEEP}

TARGETS = [
    Target(
        "xllm",
        REQUIRED,
        options={"device": "auto", "block_size": 16},  # small blocks, so that the suite's prompts span several
        logprobs_precede_filters=False,
        can_ban_ids=False,
        takes_negative_frequency_penalty=False,
        vision_kinds=("qwen2_vl",),
        updates_vision_models=False,
    )
]
