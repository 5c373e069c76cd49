"""Keeps an engine on the weights of a model that has no trainer to say when they change."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

from infer_engines.models.loading import language_model
from infer_engines.protocol import Capability, InferEngine
from infer_engines.registry import load_engine
from infer_engines.weights.fingerprints import fingerprint
from infer_engines.weights.forwards import find_overrides
from infer_engines.weights.modules import main_dtype
from infer_engines.weights.reading import read_weights
from infer_engines.weights.rotary import frequencies_of
from infer_engines.weights.sharding import Ranks, is_sharded
from swiftlite.integrations.generate.tokenizer import tokenizer_for_all_ids


class ModelSync:
    """With no engine it starts one on the model, with `engine_options`."""

    def __init__(self, model: Any, engine: InferEngine | None, engine_options: Mapping[str, Any]) -> None:
        self._model, self._plain = model, language_model(model)
        self._engine, self._options = engine, engine_options
        self._owns_engine = engine is None
        self._loaded_for: object = None
        self._sent: object = None  # the engine's version and the model's contents, at the last update
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def current(self) -> Iterator[InferEngine]:
        yield self.engine()

    def engine(self) -> InferEngine:
        with self._lock:
            if self._engine is None or (self._owns_engine and self._loaded_for != self._placement()):
                return self._load()
            engine = self._engine
            # Ranks gather a sharded model together, so none can decide alone that it has not changed.
            if is_sharded(self._model) or self._sent != self._state(engine):
                self._sent = None  # until the update has succeeded
                engine.update_weights(self._model)
                self._sent = self._state(engine)
            if self._owns_engine and Capability.SLEEP in engine.capabilities:
                engine.wake_up()
            return engine

    def close(self) -> None:
        if self._owns_engine and self._engine is not None:
            self._engine.close()

    def _load(self) -> InferEngine:
        self.close()
        self._engine = None
        tokenizer = tokenizer_for_all_ids(self._plain, self._options)
        self._engine = load_engine(self._model, **{**self._options, "tokenizer": tokenizer})
        self._loaded_for, self._sent = self._placement(), self._state(self._engine)
        return self._engine

    def _placement(self) -> object:
        """What an update cannot change."""
        plain = self._plain
        return main_dtype(plain), plain.device, is_sharded(self._model), plain.config.get_text_config().vocab_size

    def _state(self, engine: InferEngine) -> object:
        """By value, since a write through `.data`, as by DeepSpeed or a LoRA merge, leaves no other trace."""
        if engine.shares_weights or is_sharded(self._model):
            return engine.weight_version
        model = self._model
        tensors = {weight.name: fingerprint(weight, weight.tensor.dtype) for weight in read_weights(model, Ranks())}
        overrides = [override.function for override in find_overrides(model, ())]
        return engine.weight_version, tensors, overrides, frequencies_of(model)
