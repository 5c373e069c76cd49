"""Real vLLM, with its worker in this process."""

from swiftlite import Capability
from tests.conformance.targets import CORE, Target

OPTIONS = {"kv_cache_memory_bytes": 64 << 20, "block_size": 32}

IN_PROCESS = Target(
    "vllm",
    CORE | {Capability.ADAPTERS, Capability.WEIGHT_READ_BACK},
    options=OPTIONS | {"enable_lora": True},
    raw_options={"logprobs_mode": "raw_logprobs"},
    scores_at_any_temperature=False,
    shares_our_sampler=False,
    vision_kinds=("smolvlm", "llava", "qwen2_vl"),
)

TARGETS = [IN_PROCESS]
