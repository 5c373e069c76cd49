"""Patches to TRL."""

import contextlib
from typing import Any

from .patch import Function, Patch, around


@around
def _telling_rollout_func(construct: Function, trainer: Any, *arguments: Any, **options: Any) -> None:
    construct(trainer, *arguments, **options)
    if follow := getattr(trainer.rollout_func, "follow_trainer", None):
        follow(trainer)


@around
def _as_one_rollout(generate: Function, trainer: Any, *arguments: Any, **options: Any) -> Any:
    with getattr(getattr(trainer, "vllm_generation", None), "rollout", contextlib.nullcontext)():
        return generate(trainer, *arguments, **options)


PATCHES = (
    Patch(
        name="trl-rollout-func-trainer",
        package="trl",
        versions=">=1.20",
        reason="a rollout_func meets its trainer only in a rollout, and a run that resumes at its end makes none",
        wraps={"trl.trainer.grpo_trainer:GRPOTrainer.__init__": _telling_rollout_func},
    ),
    Patch(
        name="trl-tool-turns",
        package="trl",
        versions=">=1.20",
        reason="vllm_generation is not told that a turn is the last, so its prefix cache would not last between turns",
        wraps={
            "trl.trainer.grpo_trainer:GRPOTrainer._generate": _as_one_rollout,
            "trl.trainer.distillation_trainer:DistillationTrainer._generate": _as_one_rollout,
        },
    ),
)
