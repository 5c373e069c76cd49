from swiftlite import Capability
from tests.conformance.targets import CORE, Target

OPTIONS = {"kv_cache_memory_bytes": 64 << 20}

TARGETS = [
    Target(
        "vllm",
        CORE | {Capability.ADAPTERS, Capability.WEIGHT_READ_BACK},
        options=OPTIONS | {"enable_lora": True},
        raw_options={"logprobs_mode": "raw_logprobs"},
        scores_at_any_temperature=False,
        shares_our_sampler=False,
    )
]
