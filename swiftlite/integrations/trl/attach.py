"""Sets a trainer up as its constructor would have under `use_vllm`."""

import contextlib
from typing import Any

from transformers import TrainerCallback

from infer_engines.errors import UnsupportedError
from infer_engines.logs import logger
from infer_engines.patching import patches
from infer_engines.protocol import Capability, InferEngine
from swiftlite.integrations.attachment import Attachment
from swiftlite.integrations.trl.generation import EngineGeneration
from swiftlite.integrations.trl.routing import RoutingReplay
from swiftlite.integrations.trl.trainers import Seam
from swiftlite.rollout.trainer_sync import TrainerSync

_NEVER_SYNCED = -1


def attach_trl(
    trainer: Any, seam: Seam, engine: InferEngine | None, engine_options: dict[str, Any], *, replay_routing: bool
) -> Attachment:
    args, is_grpo = trainer.args, seam.trainer_name == "GRPOTrainer"
    if getattr(args, "vllm_structured_outputs_regex", None) is not None:
        raise UnsupportedError("the engine cannot apply vllm_structured_outputs_regex: leave it out")
    if is_grpo and (args.generation_kwargs or {}).get("logprobs", 0) != 0:
        raise UnsupportedError(
            "GRPO takes the first of a position's logprobs for the sampled token's: "
            "leave generation_kwargs['logprobs'] out"
        )
    corrects = is_grpo and _keeps_importance_correction(trainer)
    needs_logprobs = is_grpo or getattr(args, "distillation_objective", None) == "iw_opd"
    if replay_routing and engine is not None and Capability.ROUTED_EXPERTS not in engine.capabilities:
        raise UnsupportedError("replay_routing=True needs an engine that has return_routed_experts, as a native one")
    routing = RoutingReplay(trainer) if replay_routing else None
    sync = TrainerSync(engine, **engine_options)
    logprobs = 0 if needs_logprobs else None
    generation = EngineGeneration(trainer, sync, logprobs=logprobs, corrects=corrects, routing=routing)
    changes = {"use_vllm": True, "vllm_generation": generation, seam.step_marker: _NEVER_SYNCED}
    # Without vLLM the trainer samples from its current weights, whatever `vllm_sync_frequency` is.
    changes |= {"vllm_mode": "colocate", "vllm_sync_frequency": 1, "vllm_importance_sampling_correction": corrects}
    changes |= routing.methods() if routing else {}
    if getattr(trainer, "tools", None) or getattr(trainer, "environment_factories", None):
        patches.apply("trl-tool-turns")

    with contextlib.ExitStack() as undo:
        undo.callback(sync.close)
        sync.follow(trainer)
        for name, value in changes.items():
            if name in vars(trainer):
                undo.callback(setattr, trainer, name, getattr(trainer, name))
            else:
                undo.callback(delattr, trainer, name)
            setattr(trainer, name, value)
        trainer.callback_handler.callbacks.insert(0, resync := _Resync(trainer, seam.step_marker))
        undo.callback(trainer.pop_callback, resync)
        generation.undo = undo.pop_all()
    return Attachment(lambda: sync.attachment_engine(trainer), generation.undo)


def detach_earlier(trainer: Any) -> None:
    """Its handle may have been dropped, as when a notebook's cell runs again."""
    if isinstance(generation := getattr(trainer, "vllm_generation", None), EngineGeneration):
        generation.undo.close()


def _keeps_importance_correction(trainer: Any) -> bool:
    if not trainer.vllm_importance_sampling_correction:
        return False
    if trainer.loss_type == "vespo" and not trainer.vllm_importance_sampling_mode.startswith("token_"):
        logger.warning(
            "VESPO trains without the importance correction, which needs "
            "vllm_importance_sampling_mode='token_truncate' or 'token_mask'."
        )
        return False
    return True


class _Resync(TrainerCallback):  # type: ignore[misc]
    """TRL syncs only when the step changes, but a checkpoint can be loaded at the same step."""

    def __init__(self, trainer: Any, step_marker: str) -> None:
        self._trainer, self._step_marker = trainer, step_marker

    def _forget_sync(self, *arguments: Any, **options: Any) -> None:
        setattr(self._trainer, self._step_marker, _NEVER_SYNCED)

    on_train_begin = on_train_end = on_evaluate = on_predict = _forget_sync
