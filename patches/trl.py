"""Patches to TRL."""

from typing import Any

from .patch import Function, Patch, around


@around
def _telling_rollout_func(construct: Function, trainer: Any, *arguments: Any, **options: Any) -> None:
    construct(trainer, *arguments, **options)
    if follow := getattr(trainer.rollout_func, "follow_trainer", None):
        follow(trainer)


PATCHES = (
    Patch(
        name="trl-rollout-func-trainer",
        package="trl",
        versions=">=1.20",
        reason="a rollout_func meets its trainer only in a rollout, and a run that resumes at its end makes none",
        wraps={"trl.trainer.grpo_trainer:GRPOTrainer.__init__": _telling_rollout_func},
    ),
)
