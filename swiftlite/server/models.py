"""The names that a request's `model` may have: the engine's own, and its adapters'."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from infer_engines.engine.engine import Engine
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
        self._engine = engine
        self._given = {model.name: model for model in adapters}

    def all(self) -> Mapping[str, Model]:
        """An adapter that a trainer sends takes the place of a checkpoint with its name."""
        sent = {
            name: Model(name, self._given.get(name, self.base).prompting, AdapterRequest(name))
            for name in self._engine.core.sent_adapters()
            if name != self.base.name
        }
        return {self.base.name: self.base} | self._given | sent

    def find(self, name: object) -> Model:
        models = self.all()
        if name is None and len(models) == 1:
            return self.base
        if isinstance(name, str) and name in models:
            return models[name]
        if name is None:
            raise HttpError(400, "invalid_value", f"model is required: choose from {', '.join(models)}", "model")
        message = f"there is no model {reprlib.repr(name)}: choose from {', '.join(models)}"
        raise HttpError(404, "model_not_found", message, "model")
