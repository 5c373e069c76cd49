"""Keeps an engine on the weights of a transformers `Trainer`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed
from transformers import TrainerCallback

from infer_engines import devices
from infer_engines.engine.weight_state import POLICY
from infer_engines.errors import EngineError, UnsupportedError, WeightSyncError
from infer_engines.protocol import Capability, InferEngine
from infer_engines.registry import load_engine
from infer_engines.weights.modules import has_peft_layers, main_dtype, unwrap
from infer_engines.weights.sharding import all_gather, has_other_ranks, is_sharded


class TrainerSync(TrainerCallback):  # type: ignore[misc]
    """With no engine it starts one on the trainer's model, with `engine_options`, when one is first needed.

    Whatever sends weights is collective if the model is sharded or ranks share a server. `awake` never is.
    """

    def __init__(self, engine: InferEngine | None, **engine_options: Any) -> None:
        self._engine, self._options = engine, engine_options
        self._owns_engine = engine is None
        self._trainer: Callable[[], Any] = lambda: None  # weak, as is the model, since the trainer holds us
        self._model: Callable[[], object] = lambda: None
        self._placement: object = None  # the model's, when our own engine was started
        self._servers: list[str | None] | None = None  # each rank's
        self._run: object = None  # the trainer's state, which each call of `train` replaces
        self._version: int | None = None
        self._is_stale = False  # the weights have changed, though the step has not
        self._sends_adapter = False  # the engine has the base, and the LoRA as its default adapter
        self._is_awake = True
        self._is_held = not self._owns_engine  # by the user

    def follow(self, trainer: Any) -> None:
        """From now on, an engine that the user holds gets the final weights when this trainer's `train` ends."""
        self._trainer = weakref.ref(trainer)
        if self not in trainer.callback_handler.callbacks:
            trainer.callback_handler.callbacks.insert(0, self)  # ahead of any that evaluates on the engine
        if self._servers is None and not self._owns_engine and has_other_ranks():
            self._servers = all_gather(getattr(self._engine, "server_id", None))

    @contextlib.contextmanager
    def current(self, trainer: Any) -> Iterator[InferEngine]:
        """The engine, with the trainer's policy for plain requests. An engine of our own sleeps outside."""
        self.update(trainer)
        with self.awake() as engine:
            yield engine

    def attachment_engine(self, trainer: Any) -> InferEngine:
        """The same, left awake until the trainer next generates or begins a step."""
        engine, self._is_held = self.update(trainer), True
        if Capability.SLEEP in engine.capabilities:
            engine.wake_up()
        self._is_awake = True
        return engine

    def update(self, trainer: Any) -> InferEngine:
        """Sends the trainer's weights, unless the engine is known to have them."""
        self.follow(trainer)
        engine = self._engine_for(trainer)
        if any(self._servers or ()) and not is_sharded(trainer.model_wrapped):
            self._sync_replicas(engine, trainer)
        else:
            self._sync(engine, trainer)
        return engine

    @contextlib.contextmanager
    def awake(self) -> Iterator[InferEngine]:
        """The engine as the last `update` left it."""
        if (engine := self._engine) is None:
            raise EngineError("the trainer generates before it has sent its weights")
        if self._owns_engine and Capability.SLEEP in engine.capabilities:
            engine.wake_up()
        self._is_awake = True
        yield engine
        self._sleep()

    def close(self) -> None:
        """Leaves the trainer, and closes an engine of our own."""
        if (trainer := self._trainer()) is not None and self in trainer.callback_handler.callbacks:
            trainer.callback_handler.callbacks.remove(self)
        self._close_own_engine()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._sleep()

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._is_stale = True

    on_evaluate = on_predict = on_optimizer_step  # around those, an EMA or a schedule-free optimiser swaps the weights

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """No rollout follows the last step, or the best checkpoint that the trainer has just loaded."""
        self._is_stale = True
        if self._is_held and (trainer := self._trainer()) is not None and trainer.state is state:
            (self.attachment_engine if self._owns_engine else self.update)(trainer)

    def _sleep(self) -> None:
        engine = self._engine
        if self._owns_engine and self._is_awake and engine is not None and Capability.SLEEP in engine.capabilities:
            engine.sleep()
            self._is_awake = False

    def _close_own_engine(self) -> None:
        if self._owns_engine and self._engine is not None:
            self._engine.close()
            self._engine = None

    def _engine_for(self, trainer: Any) -> InferEngine:
        if self._owns_engine:
            model = unwrap(trainer.model)
            placement = main_dtype(model), is_sharded(trainer.model_wrapped) or model.device  # `train` may change them
            if self._model() is not model or placement != self._placement:
                self._close_own_engine()
                self._model, self._placement = weakref.ref(model), placement
        if self._engine is None:
            self._engine = _start_engine(trainer, {"tokenizer": trainer.processing_class} | self._options)
            self._run, self._is_awake = None, True
            self._sleep()  # only a wake-up gives the KV cache the room that the trainer is not using
        return self._engine

    def _sync_replicas(self, engine: InferEngine, trainer: Any) -> None:
        """Each rank has the whole model, so the first of those that share a server sends it, and the others wait."""
        servers, rank = self._servers or [], distributed.get_rank()
        try:
            if not servers[rank] or servers.index(servers[rank]) == rank:
                self._sync(engine, trainer)
        except Exception as error:
            all_gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(all_gather(None)):
            if failure:
                raise WeightSyncError(f"rank {rank} could not update its engine: {failure}")

    def _sync(self, engine: InferEngine, trainer: Any) -> None:
        model, step = trainer.model_wrapped, trainer.state.global_step
        # Only inside one run, and if nobody else has updated the engine, does the step say which weights it has.
        is_ours = trainer.is_in_train and self._run is trainer.state and engine.weight_version == self._version
        if is_ours and step == self._version and not self._is_stale:
            return
        self._run = None  # until the update has succeeded
        if not is_ours:
            self._sends_adapter = _send_all(engine, model, step)
        else:
            self._sends_adapter = self._sends_adapter and _send_adapter(engine, model, step)
            if not self._sends_adapter:
                engine.update_weights(model, version=step)
        self._run, self._version, self._is_stale = trainer.state, step, False


def _start_engine(trainer: Any, options: dict[str, Any]) -> InferEngine:
    model = trainer.model_wrapped
    if "dtype" not in options and not options.get("share_weights") and _autocasts_to_bf16(trainer):
        apart: dict[str, Any] = {"merge_lora": False} if has_peft_layers(model) else {}
        with contextlib.suppress(UnsupportedError):  # a LoRA that must be merged, which bf16 would round away
            return load_engine(model, dtype=torch.bfloat16, **apart | options)
    return load_engine(model, **options)


def _autocasts_to_bf16(trainer: Any) -> bool:
    """From float32 weights, and in hardware. A copy of a quantised model would be larger than the model."""
    model, device = unwrap(trainer.model), trainer.accelerator.device
    if trainer.accelerator.mixed_precision != "bf16" or getattr(model, "is_quantized", False):
        return False
    if getattr(trainer.args, "cast_lm_head_to_fp32", False):  # a bf16 copy would undo it
        return False
    if devices.is_cuda(device) and torch.cuda.get_device_capability(device) < (8, 0):
        return False
    return main_dtype(model) == torch.float32 and devices.default_dtype(device, torch.bfloat16) == torch.bfloat16


def _send_adapter(engine: InferEngine, model: Any, step: int) -> bool:
    """It reads no base. vLLM refuses it if a tensor of the base is trained too."""
    try:
        engine.update_weights(model, adapter=POLICY.name, version=step)
    except UnsupportedError:
        return False
    return True


def _send_all(engine: InferEngine, model: Any, step: int) -> bool:
    """Whether the engine now keeps the model's LoRA apart. It then also has the base, for a reference policy."""
    if has_peft_layers(model):
        with contextlib.suppress(UnsupportedError):  # the backend, or this kind of LoRA, can only merge
            engine.update_weights(model, version=step, merge_lora=False)
            return not engine.shares_weights
    engine.update_weights(model, version=step)
    return False
