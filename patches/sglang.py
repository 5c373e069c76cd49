"""Patches to SGLang."""

import contextlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from .patch import Function, Patch, around


@contextlib.contextmanager
def tracking_loads(model: Any, unread: set[str]) -> Iterator[None]:
    """Within the block, `model.load_weights` adds to `unread` the names of the tensors that it is given and skips.

    It watches which storages the operators read, so it need not know how a model maps their names.
    """
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import tree_leaves

    load, submit = model.load_weights, ThreadPoolExecutor.submit
    waiting: dict[int, dict[str, Any]] = {}  # by their storage's address, which no other can take while we hold them

    def storages(values: Any) -> set[int]:
        return {value.untyped_storage().data_ptr() for value in tree_leaves(values) if isinstance(value, torch.Tensor)}

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = operator(*args, **(kwargs or {}))
            for address in storages((args, kwargs)) - storages(result):  # taking a view reads nothing
                waiting.pop(address, None)
            return result

    def noted(weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            waiting.setdefault(tensor.untyped_storage().data_ptr(), {})[name] = tensor
            yield name, tensor

    def watched(function: Function, /, *arguments: Any, **keywords: Any) -> Any:
        with Reads():  # type: ignore[no-untyped-call]
            return function(*arguments, **keywords)

    def submit_watched(pool: ThreadPoolExecutor, /, *arguments: Any, **keywords: Any) -> Any:
        return submit(pool, watched, *arguments, **keywords)  # some loaders copy on other threads

    with (
        _replaced(model, "load_weights", lambda weights: watched(load, noted(weights))),
        _replaced(ThreadPoolExecutor, "submit", submit_watched),
    ):
        yield
    unread.update(*waiting.values())


@contextlib.contextmanager
def _replaced(owner: object, name: str, function: Function) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        delattr(owner, name) if own is None else setattr(owner, name, own)


@around
def _checked(update: Function, updater: Any, named_tensors: Any, load_format: str | None = None) -> tuple[bool, str]:
    from sglang.srt.distributed.communication_op import control_request_all_gather_object

    unread: set[str] = set()
    try:
        with tracking_loads(updater.get_model(), unread):
            succeeded, message = update(updater, named_tensors, load_format)
    except Exception as error:
        succeeded, message = False, f"its loader raised {type(error).__name__}: {error}"
    outcomes = control_request_all_gather_object((None if succeeded else message, unread))
    if errors := [error for error, _ in outcomes if error is not None]:
        return False, errors[0]
    if skipped := set.intersection(*(names for _, names in outcomes)):  # a rank may skip another's experts
        return False, f"its model has no place for {', '.join(sorted(skipped)[:5])}"
    return True, message


_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater:WeightUpdater"

PATCHES = (
    Patch(
        name="sglang-checked-updates",
        package="sglang",
        versions=">=1.0.1",
        reason="a weight update succeeds though the loader skipped a tensor, and kills the scheduler if it raises",
        wraps={f"{_UPDATER}.update_weights_from_tensor": _checked},
        needs=("sglang.srt.distributed.communication_op:control_request_all_gather_object",),
    ),
)
