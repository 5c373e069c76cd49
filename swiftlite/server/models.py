"""The names that a request's `model` may have: the engine's own, and its adapters'."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from infer_engines.engine.engine import Engine
from infer_engines.engine.weight_state import BASE_MODEL, POLICY
from infer_engines.requests import AdapterRequest
from swiftlite.server.errors import HttpError
from swiftlite.templates.prompting import Prompting


@dataclass(frozen=True)
class Model:
    name: str
    prompting: Prompting = field(default_factory=Prompting)
    adapter: AdapterRequest | None = None


class Models:
    def __init__(self, engine: Engine, base: Model, *adapters: Model) -> None:
        self.base = base
        self.given = {model.name: model for model in adapters}
        self._core = engine.core

    def all(self) -> Mapping[str, Model]:
        """An adapter that a trainer sends takes the place of a checkpoint with its name."""
        sent = {
            name: Model(name, self.given.get(name, self.base).prompting, AdapterRequest(name))
            for name in self._core.sent_adapters()
        }
        unadapted = {BASE_MODEL.name: replace(self.base, name=BASE_MODEL.name, adapter=BASE_MODEL)}
        models = (unadapted if self._core.weights.default_adapter else {}) | self.given | sent
        return {self.base.name: self.base} | {name: model for name, model in models.items() if name != self.base.name}

    def find(self, name: object) -> Model:
        models = self.all()
        # A trainer's default adapter, and the base under it, are not further models that a client must choose from.
        beside = {POLICY.name, BASE_MODEL.name} if self._core.weights.default_adapter and not self.given else set()
        if name is None and models.keys() <= {self.base.name, *beside}:
            return self.base
        if isinstance(name, str) and name in models:
            return models[name]
        if name is None:
            raise HttpError(400, "invalid_value", f"model is required: choose from {', '.join(models)}", "model")
        message = f"there is no model {reprlib.repr(name)}: choose from {', '.join(models)}"
        raise HttpError(404, "model_not_found", message, "model")
