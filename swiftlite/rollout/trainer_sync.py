"""Keeps an engine on the weights of a transformers `Trainer`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import distributed
from transformers import TrainerCallback

from infer_engines.engine.weight_state import POLICY
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.protocol import Capability, InferEngine
from infer_engines.registry import load_engine
from infer_engines.weights.modules import has_peft_layers, main_dtype, unwrap
from infer_engines.weights.sharding import all_gather, has_other_ranks, is_sharded


class TrainerSync(TrainerCallback):  # type: ignore[misc]
    """With no engine it starts one on the trainer's model, with `engine_options`, when one is first needed."""

    def __init__(self, engine: InferEngine | None, **engine_options: Any) -> None:
        self._engine, self._options = engine, engine_options
        self._owns_engine = engine is None
        self._trainer: Callable[[], Any] = lambda: None  # weak, as is the model, since the trainer holds us
        self._model: Callable[[], object] = lambda: None
        self._dtype: object = None
        self._run: object = None  # the trainer's state, which each call of `train` replaces
        self._version: int | None = None
        self._sends_adapter = False  # the engine has the base, and the LoRA as its default adapter

    def follow(self, trainer: Any) -> None:
        """From now on, an engine that the user holds gets the final weights when this trainer's `train` ends."""
        self._trainer = weakref.ref(trainer)
        if not self._owns_engine and self not in trainer.callback_handler.callbacks:
            trainer.callback_handler.callbacks.insert(0, self)  # ahead of any that evaluates on the engine

    @contextlib.contextmanager
    def current(self, trainer: Any) -> Iterator[InferEngine]:
        """The engine, with the trainer's policy for plain requests. An engine of our own sleeps outside."""
        engine = self.attachment_engine(trainer)
        yield engine
        if self._sleeps(engine):
            engine.sleep()

    def attachment_engine(self, trainer: Any) -> InferEngine:
        """The same, left awake."""
        self.follow(trainer)
        engine = self._engine_for(trainer)
        self._sync_ranks(engine, trainer, is_final=False)
        if self._sleeps(engine):
            engine.wake_up()
        return engine

    def close(self) -> None:
        """Leaves the trainer, and closes an engine of our own."""
        if (trainer := self._trainer()) is not None and self in trainer.callback_handler.callbacks:
            trainer.callback_handler.callbacks.remove(self)
        if self._owns_engine and self._engine is not None:
            self._engine.close()
            self._engine = None

    def _sleeps(self, engine: InferEngine) -> bool:
        return self._owns_engine and Capability.SLEEP in engine.capabilities

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """No rollout follows the last step, or the best checkpoint that the trainer has just loaded."""
        if self._engine is not None and (trainer := self._trainer()) is not None and trainer.state is state:
            self._sync_ranks(self._engine, trainer, is_final=True)

    def _engine_for(self, trainer: Any) -> InferEngine:
        dtype = main_dtype(unwrap(trainer.model))  # `bf16_full_eval` casts the model
        if self._engine is None or (self._owns_engine and (self._model() is not trainer.model or dtype != self._dtype)):
            if self._engine is not None:
                self._engine.close()
            self._engine = load_engine(trainer.model_wrapped, **{"tokenizer": trainer.processing_class} | self._options)
            self._model, self._dtype, self._run = weakref.ref(trainer.model), dtype, None
        return self._engine

    def _sync_ranks(self, engine: InferEngine, trainer: Any, *, is_final: bool) -> None:
        """If each rank has the whole model, the first of those that share a server sends it, and the others wait."""
        is_replicated = has_other_ranks() and not is_sharded(trainer.model_wrapped)
        server = getattr(engine, "server_id", None)
        if not is_replicated or not any(servers := all_gather(server)):
            self._sync(engine, trainer, is_final)
            return
        try:
            if not server or servers.index(server) == distributed.get_rank():
                self._sync(engine, trainer, is_final)
        except Exception as error:
            all_gather(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(all_gather(None)):
            if failure:
                raise WeightSyncError(f"rank {rank} could not update its engine: {failure}")

    def _sync(self, engine: InferEngine, trainer: Any, is_final: bool) -> None:
        model, step = trainer.model_wrapped, trainer.state.global_step
        # Only inside one run, and if nobody else has updated the engine, does the step say which weights it has.
        is_ours = self._run is trainer.state and engine.weight_version == self._version
        if is_ours and trainer.is_in_train and step == self._version and not is_final:
            return
        self._run = None  # until the update has succeeded
        if not (is_ours and trainer.is_in_train):
            self._sends_adapter = _send_all(engine, model, step)
        else:
            self._sends_adapter = self._sends_adapter and _send_adapter(engine, model, step)
            if not self._sends_adapter:
                engine.update_weights(model, version=step)
        self._run, self._version = trainer.state, step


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
