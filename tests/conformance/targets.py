"""What the conformance suite runs on. `--target=MODULE` names a module whose `TARGETS` it takes instead of these."""

from dataclasses import dataclass, field
from importlib.util import find_spec

import pytest

from swiftlite import Capability, load_engine
from tests.support import vision

CORE = frozenset(
    {
        Capability.STREAMING,
        Capability.ABORT,
        Capability.SEED,
        Capability.LOGPROBS_RAW,
        Capability.LOGPROBS_TEMPERATURE,
        Capability.LOGPROBS_SAMPLED,
        Capability.SCORE,
        Capability.WEIGHT_UPDATE,
    }
)


@dataclass(frozen=True)
class Target:
    backend: str
    required: frozenset[Capability]  # what it must be able to do, so that it cannot pass by refusing
    options: dict = field(default_factory=dict)
    # For a backend that reports one kind of logprobs for all requests: the options that make it the raw kind.
    raw_options: dict | None = None
    scores_at_any_temperature: bool = True
    shares_our_sampler: bool = True  # another library counts its noise from the start of an answer
    logprobs_precede_filters: bool = True  # otherwise raw and temperature logprobs are refused with a filter
    can_ban_ids: bool = True  # otherwise it refuses min_tokens and suppress_tokens, and fails if it picks padding
    masks_need_top_k: bool = False
    top_k_keeps_ties: bool = True  # otherwise it keeps exactly k ids, the lowest first
    takes_negative_frequency_penalty: bool = True
    updates_vision_models: bool = True
    vision_kinds: tuple[str, ...] = ()  # the tiny vision-language models that it must run
    variant: str = ""  # tells two targets of one backend apart

    @property
    def id(self):
        return f"{self.backend}{self.variant}"

    def open(self, model, **options):
        return load_engine(model, self.backend, **{"dtype": "float32", "device": "cpu"} | self.options | options)


def engine_only(*cases):
    """Those of a test's cases that are decided before any backend is asked."""
    return [pytest.param(case, marks=pytest.mark.engine_only) for case in cases]


# A GPU machine may lack the package.
CONSTRAINTS = frozenset({Capability.CONSTRAINTS} if find_spec("llguidance") else ())
TRAINER_OPTIONS = frozenset({Capability.LOGIT_BIAS, Capability.SAMPLING_MASK, Capability.SCORE_TOP_LOGPROBS})
_IN_PROCESS = (
    CORE
    | TRAINER_OPTIONS
    | CONSTRAINTS
    | {Capability.REASONING_BUDGET}
    | {Capability.BEAM_SEARCH, Capability.ADAPTERS, Capability.WEIGHT_READ_BACK, Capability.SLEEP}
)
TARGETS = [
    Target("native", _IN_PROCESS, vision_kinds=vision.KINDS),
    Target("transformers", _IN_PROCESS, vision_kinds=vision.KINDS),
    Target("native", _IN_PROCESS, {"overlap": True}, vision_kinds=("qwen2_vl",), variant="_overlap"),
]
