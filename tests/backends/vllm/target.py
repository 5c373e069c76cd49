"""Real vLLM, with its worker in this process."""

from vllm.model_executor.models import registry

from swiftlite import Capability
from tests.conformance.targets import CONSTRAINTS, CORE, TRAINER_OPTIONS, Target

# To keep CUDA out of this process, vLLM would start another for each architecture, only to look at its class.
registry._run_in_subprocess = lambda inspect: inspect()

OPTIONS = {"kv_cache_memory_bytes": 64 << 20, "block_size": 32}

IN_PROCESS = Target(
    "vllm",
    CORE | TRAINER_OPTIONS | CONSTRAINTS | {Capability.ADAPTERS, Capability.WEIGHT_READ_BACK},
    options=OPTIONS | {"enable_lora": True},
    raw_options={"logprobs_mode": "raw_logprobs"},
    scores_at_any_temperature=False,
    shares_our_sampler=False,
    masks_need_top_k=True,
    top_k_keeps_ties=False,
    vision_kinds=("smolvlm", "llava", "qwen2_vl"),
)

TARGETS = [IN_PROCESS]
