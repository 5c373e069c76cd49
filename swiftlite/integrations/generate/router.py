"""Stands in for one model's `generate`, and sends each call to the engine or to the original."""

import contextlib
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, TypeVar

import transformers
from packaging.version import Version
from transformers.generation.utils import is_deepspeed_zero3_enabled, is_fsdp_managed_module

from infer_engines.errors import EngineError, UnsupportedError, WeightSyncError
from infer_engines.logs import logger
from infer_engines.protocol import InferEngine
from infer_engines.weights.sharding import all_gather, has_other_ranks, is_sharded
from infer_engines.weights.trees import home_of
from swiftlite.integrations.generate.arguments import UnservedError, by_name
from swiftlite.integrations.generate.calls import prepare

T = TypeVar("T")
CurrentEngine = Callable[[], contextlib.AbstractContextManager[InferEngine]]


class Router:
    """It sits on the plain model, which PEFT and all other wrappers end up calling. A later one calls its `detach`."""

    def __init__(
        self, model: Any, current_engine: CurrentEngine, detach: Callable[[], None], *, deterministic: bool
    ) -> None:
        for earlier in _layers_of_generate(model):
            if isinstance(earlier, Router) and earlier._current_engine is not None:  # noqa: SLF001
                earlier._detach()  # noqa: SLF001
        self.model, self._deterministic = model, deterministic
        self._current_engine: CurrentEngine | None = current_engine
        self._detach: Callable[[], None] = detach
        self._replaced = vars(model).get("generate")
        self._original = model.generate
        self._warned: set[str] = set()
        functools.update_wrapper(self, self._original, updated=())
        model.generate = self

    def remove(self) -> None:
        """If FSDP2 has wrapped us since, we stay inside its wrapper and pass every call on."""
        self._current_engine, self._detach = None, lambda: None
        if vars(self.model).get("generate") is self:
            del self.model.generate
            if self._replaced is not None:
                self.model.generate = self._replaced

    def __reduce__(self) -> tuple[Any, ...]:
        """As for a bound method. A copy of the model has no attributes yet when this runs, so it gets its class's."""
        return getattr, (self.model, "generate")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._current_engine is not None:
            try:
                return self._on_engine(self._current_engine, by_name(args, kwargs))
            except UnservedError as error:
                self._allow_original(error)
            except WeightSyncError as error:
                self._allow_original(UnservedError("this model as it now is", str(error)))
        return self._original(*args, **kwargs)

    def _on_engine(self, current_engine: CurrentEngine, given: dict[str, Any]) -> Any:
        run = _on_all_ranks if _is_collective(self.model, given.get("synced_gpus")) else _on_this_rank
        call = run(lambda: prepare(self.model, given))
        with current_engine() as engine:
            try:
                return run(lambda: call.run(engine))
            except UnservedError as error:
                unserved = error  # raised outside, so that the engine first frees its memory for the original
        raise unserved

    def _allow_original(self, error: UnservedError) -> None:
        what = f"{error.cause} ({error.detail})" if error.detail else error.cause
        if self._deterministic:
            raise UnsupportedError(
                f"the engine cannot serve {what}, and transformers' generate would not keep deterministic=True"
            ) from None
        if error.cause not in self._warned:
            self._warned.add(error.cause)
            logger.warning(
                "The engine cannot serve %s, so such calls run transformers' generate, which is slower.", what
            )


def check_routable(model: Any) -> None:
    """We stand in for transformers' own `generate`, and cannot know what another does."""
    if Version(transformers.__version__).major < 5:
        raise UnsupportedError(
            f"serving model.generate needs transformers 5, not {transformers.__version__}: upgrade, or use load_engine"
        )
    if _layers_of_generate(model)[-1] != MethodType(transformers.GenerationMixin.generate, model):
        raise UnsupportedError(
            f"this {type(model).__name__} has a generate of its own, which an engine cannot stand in for: "
            "use load_engine and engine.infer"
        )


def _layers_of_generate(model: Any) -> list[Any]:
    """Routers and FSDP2's wrappers, outermost first, and then the function inside them."""
    layers = [model.generate]
    while isinstance(layers[-1], Router) or home_of(layers[-1]).startswith("torch.distributed."):
        layers.append(layers[-1].__wrapped__)
    return layers


def _is_collective(model: Any, synced_gpus: bool | None) -> bool:
    if synced_gpus is None:
        synced_gpus = is_deepspeed_zero3_enabled() or is_fsdp_managed_module(model)  # transformers' own default
    return has_other_ranks() and (synced_gpus or is_sharded(model))


def _on_this_rank(step: Callable[[], T]) -> T:
    return step()


def _on_all_ranks(step: Callable[[], T]) -> T:
    """The original `generate` is collective here, so if one rank has to run it, all do."""
    unserved = None
    try:
        result = step()
    except UnservedError as error:
        unserved = error
    except Exception as error:
        all_gather(f"{type(error).__name__}: {error}")
        raise
    outcomes = all_gather(unserved)
    for rank, outcome in enumerate(outcomes):
        if isinstance(outcome, str):
            raise EngineError(f"generate failed on rank {rank} with {outcome}")
    if any(outcomes):
        raise next(filter(None, outcomes))
    return result
