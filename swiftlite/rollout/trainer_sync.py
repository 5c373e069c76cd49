"""Keeps an engine on the weights of a transformers `Trainer`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import distributed

from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.protocol import Capability, InferEngine
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest
from infer_engines.weights.modules import main_dtype, unwrap
from infer_engines.weights.sharding import all_gather, has_other_ranks, is_sharded
from infer_engines.weights.sources import gather_weights

ADAPTER = AdapterRequest("policy")


class TrainerSync:
    def __init__(self, engine: InferEngine | None) -> None:
        self._engine = engine
        self._owns_engine = engine is None
        self._model: Callable[[], object] = lambda: None  # weak, since the trainer holds us
        self._dtype: object = None
        self._run: object = None  # the trainer's state, which each call of `train` replaces
        self._version: int | None = None
        self._adapter: AdapterRequest | None = None

    @contextlib.contextmanager
    def current(self, trainer: Any) -> Iterator[tuple[InferEngine, AdapterRequest | None]]:
        """The engine and the adapter that are the trainer's policy now. An engine of our own sleeps outside."""
        engine = self._engine_for(trainer)
        if has_other_ranks() and not is_sharded(trainer.model_wrapped):
            self._sync_replicas(engine, trainer)
        else:
            self._sync(engine, trainer)
        sleeps = self._owns_engine and Capability.SLEEP in engine.capabilities
        if sleeps:
            engine.wake_up()
        yield engine, self._adapter
        if sleeps:
            engine.sleep()

    def _engine_for(self, trainer: Any) -> InferEngine:
        dtype = main_dtype(unwrap(trainer.model))  # `bf16_full_eval` casts the model
        if self._engine is None or (self._owns_engine and (self._model() is not trainer.model or dtype != self._dtype)):
            if self._engine is not None:
                self._engine.close()
            self._engine = load_engine(trainer.model_wrapped, tokenizer=trainer.processing_class)
            self._model, self._dtype, self._run = weakref.ref(trainer.model), dtype, None
        return self._engine

    def _sync_replicas(self, engine: InferEngine, trainer: Any) -> None:
        """Each rank has the whole model, so of those that share a server the first sends it and the others wait."""
        servers = all_gather(server := getattr(engine, "server_id", None))
        if not any(servers):
            self._sync(engine, trainer)
            return
        sender = servers.index(server) if server else distributed.get_rank()
        try:
            if sender == distributed.get_rank():
                self._sync(engine, trainer)
        except Exception as error:
            all_gather((None, f"{type(error).__name__}: {error}"))
            raise
        outcomes = all_gather((self._adapter, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise WeightSyncError(f"rank {rank} could not update its engine: {failure}")
        self._adapter = outcomes[sender][0]

    def _sync(self, engine: InferEngine, trainer: Any) -> None:
        model, step = trainer.model_wrapped, trainer.state.global_step
        # Only inside one run, and if nobody else has updated the engine, does the step say which weights it has.
        is_ours = self._run is trainer.state and engine.weight_version == self._version
        if is_ours and trainer.is_in_train and step == self._version:
            return
        self._run = None  # until the update has succeeded
        if not is_ours:
            self._adapter = _send_base_and_adapter(engine, model, step)
        elif self._adapter:
            engine.update_weights(model, adapter=ADAPTER.name, version=step)
        if not self._adapter:
            engine.update_weights(model, version=step)
        self._run, self._version = trainer.state, step


def _send_base_and_adapter(engine: InferEngine, model: Any, step: int) -> AdapterRequest | None:
    """For a PEFT model: the base once, and from then on the adapter alone, which no rounding can lose."""
    if not hasattr(unwrap(model), "peft_config") or Capability.ADAPTERS not in engine.capabilities:
        return None
    if engine.shares_weights and not engine.update_weights(model, version=step).bytes:
        return None  # it runs the trainer's own LoRA layers
    engine.update_weights(gather_weights(model, part="base"), version=step)
    try:
        engine.update_weights(model, adapter=ADAPTER.name, version=step)
    except UnsupportedError:  # one that can only be merged, such as LoRA on fused experts
        return None
    return ADAPTER
