"""The engine of ms-swift's GRPO and GKD trainers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from swift.utils import get_logger

from infer_engines.protocol import InferEngine
from infer_engines.registry import load_engine
from infer_engines.requests import RequestConfig
from swiftlite.integrations.ms_swift.engine import TemplateEngine
from swiftlite.integrations.ms_swift.settings import RolloutSettings
from swiftlite.integrations.ms_swift.wrappers import without_training_wrappers
from swiftlite.rollout.trainer_sync import TrainerSync
from swiftlite.rollout.trl_sampling import StepSeeds


class _Sync(TrainerSync):
    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with without_training_wrappers(self._trainer()):
            super().on_train_end(args, state, control, **kwargs)


class TrainerEngine(TemplateEngine):
    def __init__(self, settings: RolloutSettings, trainer: Any) -> None:
        super().__init__(trainer.engine.template)  # the trainer's, without packing or sequence parallelism
        self.template.max_length = None  # as when the trainer encodes the prompt with its answer
        if self.template.use_model:
            self.template.model = trainer.model
        self._trainer = trainer
        self._awake: InferEngine | None = None
        self._seeds = StepSeeds()
        options = {"backend": settings.backend, "tokenizer": self.engine_processor(), **settings.options}
        self._sync = _Sync(load_engine(settings.url, **options)) if settings.url else _Sync(None, **options)
        get_logger().info(f"Rollouts run on swiftlite's {settings.backend} backend.")

    def infer(self, infer_requests: list[Any], request_config: Any, *, use_tqdm: bool | None = None) -> list[Any]:
        config = RequestConfig.for_rollout(**self.settings_of(request_config))
        with self.awake() as engine:
            return self.answer(engine, infer_requests, self._seeds.next(config, self._trainer, engine))

    @contextlib.contextmanager
    def awake(self) -> Iterator[InferEngine]:
        """The engine, with the trainer's weights. Every rank must enter the outermost of these."""
        if self._awake is not None:
            yield self._awake
            return
        with without_training_wrappers(self._trainer), self._sync.current(self._trainer) as engine:
            self._awake = engine
            try:
                yield engine
            finally:
                self._awake = None
