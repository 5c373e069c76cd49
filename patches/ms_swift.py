"""Patches to ms-swift, which has no registry of engines. Each calls a hook, and changes nothing until that is set."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .patch import Function, Patch, around

VERSIONS = ">=4.0"
TESTED_VERSIONS = "==4.6.*"
_TRAINER = "swift.rlhf_trainers.rollout_mixin:RolloutTrainerMixin"


@dataclass
class Hooks:
    on_arguments: Callable[[Any], None] | None = None
    # From a trainer to an engine that also has the context `awake()`.
    trainer_engine: Callable[[Any], Any] | None = None
    sampler_engine: Callable[[Any], Any] | None = None


hooks = Hooks()


@around
def _reporting_arguments(set_seed: Function, pipeline: Any) -> None:
    """This is a pipeline's first call after it has parsed its arguments, and so imported its plugins."""
    if hooks.on_arguments:
        hooks.on_arguments(pipeline.args)
    set_seed(pipeline)


@around
def _preparing_our_engine(prepare: Function, trainer: Any) -> None:
    prepare(trainer)
    if hooks.trainer_engine:
        trainer.engine = hooks.trainer_engine(trainer)
        trainer.use_fast_infer = True  # the other path gathers the whole model for `generate`
        trainer.request_config.logprobs = True
        trainer.disable_rollout_importance_sampling = False
        trainer.use_gym_env = bool(getattr(trainer.args, "use_gym_env", False))  # read only with vLLM


@around
def _rolling_out(with_vllm: Function, trainer: Any, samples: list[Any]) -> Any:
    if trainer.args.use_vllm:
        return with_vllm(trainer, samples)
    with trainer._disable_sp_context(), trainer.engine.awake():  # for all turns, which so share a prefix cache
        return trainer._infer_single_or_multi_turn(samples, trainer.request_config)


@around
def _preparing_our_sampler(prepare: Function, sampler: Any) -> None:
    if hooks.sampler_engine:
        sampler.infer_engine = hooks.sampler_engine(sampler)
    else:
        prepare(sampler)


@dataclass
class _WholeBatches:
    """Rows whose length is rounded up, since ms-swift leaves out a last batch that is not full."""

    rows: Any
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.rows) / self.batch_size) * self.batch_size

    def __getitem__(self, batch: slice) -> Any:
        return self.rows[batch]


@around
def _with_every_row(get_dataset: Function, pipeline: Any) -> Any:
    """The last piece of `--data_range` also gets the rows that equal pieces leave over."""
    if not hooks.sampler_engine:
        return get_dataset(pipeline)
    undivided = copy.copy(pipeline)
    undivided.cur_piece, undivided.total_piece = 0, 1
    rows = get_dataset(undivided)
    piece, size = pipeline.cur_piece, len(rows) // pipeline.total_piece
    end = len(rows) if piece + 1 == pipeline.total_piece else size * (piece + 1)
    return _WholeBatches(rows.select(range(size * piece, end)), pipeline.args.num_sampling_batch_size)


PATCHES = (
    Patch(
        name="ms-swift-arguments",
        package="ms-swift",
        versions=VERSIONS,
        reason="a plugin is imported while the arguments are parsed, and is never shown them",
        wraps={"swift.pipelines.base:SwiftPipeline._set_seed": _reporting_arguments},
    ),
    Patch(
        name="ms-swift-rollout-engine",
        package="ms-swift",
        versions=VERSIONS,
        reason="the GRPO and GKD trainers generate only with transformers or vLLM, and take logprobs only from vLLM",
        wraps={f"{_TRAINER}._prepare_vllm": _preparing_our_engine, f"{_TRAINER}._fast_infer": _rolling_out},
        needs=(f"{_TRAINER}._infer_single_or_multi_turn", f"{_TRAINER}._disable_sp_context"),
    ),
    Patch(
        name="ms-swift-sampler-engine",
        package="ms-swift",
        versions=VERSIONS,
        reason="--sampler_engine has fixed choices, and rows that do not fill a batch are left out",
        wraps={
            "swift.pipelines.sampling.vanilla_sampler:VanillaSampler._prepare_sampler": _preparing_our_sampler,
            "swift.pipelines.sampling.sampling:SwiftSampling._get_dataset": _with_every_row,
        },
    ),
)
