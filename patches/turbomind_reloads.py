"""TurboMind 0.9 to 0.13: `update_params` any number of times.

Upstream's second round finds the converter's list of tensors used up, and writes nothing. Filling that list again is
not enough: the first round ended by packing the weights, which frees the gate and up projections. So each round gets
tensors that have never been packed, from a sleep at level 2 if there was one, and otherwise from a new native model.
"""

import inspect
from typing import Any

from .patch import Function, Patch, around

_MODULE = "lmdeploy.turbomind.turbomind"
_MODEL = f"{_MODULE}:TurboMind"


class _Watched:
    """The native model, and whether its weights are packed."""

    def __init__(self, native: Any) -> None:
        self.is_packed = False
        self.is_asleep = False
        self.identity = object()  # for those who must not keep it alive
        self._native = native

    def process_weight(self, *arguments: Any) -> None:
        self.is_packed = True
        self._native.process_weight(*arguments)

    def sleep(self, index: int, level: int) -> None:
        self._native.sleep(index, level)
        self.is_asleep = True
        if level == 2:
            self.is_packed = False

    def wakeup(self, index: int, tags: list[str], *rank: int) -> None:
        self._native.wakeup(index, tags, *rank)
        if "kv_cache" in tags:
            self.is_asleep = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)


@around
def _watching(build: Function, self: Any, **arguments: Any) -> _Watched:
    self.built_from = arguments
    return _Watched(build(self, **arguments))


@around
def _repeatable(update_params: Function, self: Any, request: Any) -> None:
    if not hasattr(self, "_export_iter"):
        _begin_round(self)
    try:
        update_params(self, request)
    except BaseException:
        self.abandon_update()
        raise
    if request.finished:
        self.abandon_update()


def _begin_round(model: Any) -> None:
    if not hasattr(model, "built_from"):
        raise RuntimeError("update_params needs a TurboMind that was made from a checkpoint, with this patch on")
    if model.model_comm is None or model.model_comm.is_packed:
        if hasattr(model, "store") or getattr(model.model_comm, "is_asleep", False):
            raise RuntimeError("asleep or across machines, a reload must follow sleep(2) and wakeup(['weights'])")
        model.close()  # first, since two would not fit
        model.model_comm = model._from_hf(**model.built_from)
    if inspect.signature(model._get_model_params).parameters:  # from 0.10.1 update_params does this itself
        model._tm_model.tm_params.clear()
        model._get_model_params(model.model_comm, model._tm_model.tm_params)


def _abandon_update(self: Any) -> None:
    """The next `update_params` starts a new round, whatever became of the last."""
    vars(self).pop("_export_iter", None)


@around
def _raising(_: Function, self: Any) -> None:
    """Upstream logs the tensors that it has not written, and then runs on whatever their memory held."""
    if unwritten := sorted(self._tm_model.tm_params):
        source = "update" if hasattr(self, "_export_iter") else "checkpoint"
        raise RuntimeError(f"the {source} left out {', '.join(unwritten[:8])}")


@around
def _noting_the_model(create: Function, self: Any, *arguments: Any) -> Any:
    self._made_for = getattr(self.tm_model.model_comm, "identity", None)
    return create(self, *arguments)


def _renewed(model_inst: Any) -> property:
    """An instance's native handle points into the native model that made it."""

    def get(self: Any) -> Any:
        if getattr(self, "_made_for", None) is not getattr(self.tm_model.model_comm, "identity", None):
            self._model_inst = None
        return model_inst.fget(self)

    return property(get)


PATCH = Patch(
    name="turbomind-repeated-reloads",
    package="lmdeploy",
    versions=">=0.9,<0.14",
    reason="TurboMind's update_params does nothing once the model has weights",
    wraps={
        f"{_MODEL}._from_hf": _watching,
        f"{_MODEL}.update_params": _repeatable,
        f"{_MODEL}._check_unloaded_tm_params": _raising,
        f"{_MODULE}:TurboMindInstance._create_model_instance": _noting_the_model,
        f"{_MODULE}:TurboMindInstance.model_inst": _renewed,
    },
    adds={f"{_MODEL}.abandon_update": _abandon_update},
    needs=(f"{_MODEL}._get_model_params", f"{_MODEL}.close"),
)
