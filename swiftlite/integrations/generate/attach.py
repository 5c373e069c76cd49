"""`attach` for a model, and for a trainer that generates by calling its model's `generate`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback

from infer_engines.models.loading import language_model
from infer_engines.protocol import InferEngine
from infer_engines.weights.peft_layers import is_lora_layer
from swiftlite.integrations.attachment import Attachment
from swiftlite.integrations.generate.arguments import UnservedError
from swiftlite.integrations.generate.model_sync import ModelSync
from swiftlite.integrations.generate.router import Router, check_routable
from swiftlite.integrations.generate.tokenizer import tokenizer_for_all_ids
from swiftlite.rollout.trainer_sync import TrainerSync


def attach_model(model: Any, engine: InferEngine | None, engine_options: Mapping[str, Any]) -> Attachment:
    plain = language_model(model)
    check_routable(plain)
    sync = ModelSync(model, engine, engine_options)
    sync.engine()  # a bad option, or an engine for another model, is reported here
    undo = contextlib.ExitStack()
    undo.callback(sync.close)
    undo.callback(
        Router(plain, sync.current, undo.close, deterministic=_is_deterministic(engine, engine_options)).remove
    )
    return Attachment(sync.engine, undo)


def attach_trainer(trainer: Any, engine: InferEngine | None, engine_options: Mapping[str, Any]) -> Attachment:
    plain = language_model(trainer.model)
    check_routable(plain)
    options = dict(engine_options)
    if engine is None:
        if isinstance(trainer.processing_class, PreTrainedTokenizerBase | ProcessorMixin):
            options.setdefault("tokenizer", trainer.processing_class)
        options["tokenizer"] = tokenizer_for_all_ids(plain, options)
    sync = TrainerSync(engine, **options)
    sync.follow(trainer)
    undo = contextlib.ExitStack()
    undo.callback(sync.close)
    undo.callback(_TrainerRouting(trainer, sync, undo.close, deterministic=_is_deterministic(engine, options)).remove)
    return Attachment(lambda: sync.attachment_engine(trainer), undo)


def _is_deterministic(engine: InferEngine | None, engine_options: Mapping[str, Any]) -> bool:
    return bool(engine_options.get("deterministic") or getattr(engine, "deterministic", False))


class _TrainerRouting(TrainerCallback):  # type: ignore[misc]
    """It holds the trainer weakly, so that a model which outlives it does not keep the optimiser's state."""

    def __init__(self, trainer: Any, sync: TrainerSync, detach: Callable[[], None], *, deterministic: bool) -> None:
        self._trainer, self._sync, self._detach = weakref.ref(trainer), sync, detach
        self._deterministic = deterministic
        self._route(trainer)
        trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """With `model_init`, each run has a new model."""
        if (trainer := self._trainer()) is not None and language_model(trainer.model) is not self._router.model:
            self._unroute()
            self._route(trainer)

    def remove(self) -> None:
        self._unroute()
        if (trainer := self._trainer()) is not None:
            trainer.remove_callback(self)

    def _route(self, trainer: Any) -> None:
        model = language_model(trainer.model)
        self._router = Router(model, self._current_engine, self._detach, deterministic=self._deterministic)
        self._adapters = _active_adapters(trainer.model)
        self._unroute = weakref.finalize(trainer, self._router.remove)

    @contextlib.contextmanager
    def _current_engine(self) -> Iterator[InferEngine]:
        if _active_adapters(self._router.model) != self._adapters:  # the engine is updated only once a step
            raise UnservedError("another adapter than the trainer's", "disable_adapter() or set_adapter()")
        with self._sync.current(self._trainer()) as engine:
            yield engine


def _active_adapters(model: Any) -> set[str]:
    layers = (layer for layer in model.modules() if is_lora_layer(layer) and not layer.disable_adapters)
    return {name for layer in layers for name in layer.active_adapters}
