"""What the routes share."""

from dataclasses import dataclass, field

from infer_engines.engine.engine import Engine
from infer_engines.errors import EngineError
from infer_engines.requests import RequestConfig
from swiftlite.server.admission import Admission
from swiftlite.server.errors import HttpError
from swiftlite.server.models import Models
from swiftlite.server.settings import Settings


@dataclass
class Service:
    engine: Engine
    models: Models
    settings: Settings
    defaults: RequestConfig = field(default_factory=RequestConfig)  # for what an OpenAI request leaves out
    admission: Admission = field(init=False)

    def __post_init__(self) -> None:
        self.admission = Admission(self.settings)

    def state(self) -> str:
        """Raises if the engine is closed or dead. It does not wait for a step."""
        core = self.engine.core
        try:
            core.check_alive()
        except EngineError as error:
            raise HttpError(503, "engine_unavailable", str(error)) from None
        return "asleep" if core.weights.asleep else "awaiting_weights" if core.weights.lacking else "ok"
