"""Real SGLang on the CPU. Sleep is over a stand-in for the library that unmaps memory."""

from swiftlite import Capability
from tests.conformance.targets import CONSTRAINTS, CORE, TRAINER_OPTIONS, Target

OPTIONS = {
    "attention_backend": "torch_native",
    "max_total_tokens": 16384,
    "max_num_seqs": 64,
    "page_size": 16,
    "chunked_prefill_size": 128,
    "enable_memory_saver": True,
}

SGLANG = Target(
    "sglang",
    CORE | TRAINER_OPTIONS | CONSTRAINTS | {Capability.REASONING_BUDGET, Capability.SLEEP},
    options=OPTIONS,
    scores_at_any_temperature=False,
    vision_kinds=("qwen2_vl", "qwen2_5_vl"),
)

TARGETS = [SGLANG]
