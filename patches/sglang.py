"""Finds the tensors that a model's loader was given and never read, without knowing how it maps their names."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_Waiting = dict[int, dict[str, Tensor]]  # by their storage's address, which no other can take while we hold them


@contextlib.contextmanager
def unread_by(model: Any, unread: set[str]) -> Iterator[None]:
    """Within the block, `model.load_weights` adds their names to `unread`."""
    load, submit = model.load_weights, ThreadPoolExecutor.submit
    waiting: _Waiting = {}

    def noted(weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            waiting.setdefault(tensor.untyped_storage().data_ptr(), {})[name] = tensor
            yield name, tensor

    def watched(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with _Reads(waiting):
            return function(*arguments, **keywords)

    def submit_watched(pool: ThreadPoolExecutor, /, *arguments: Any, **keywords: Any) -> Any:
        return submit(pool, watched, *arguments, **keywords)  # some loaders copy on other threads

    with (
        mock.patch.object(model, "load_weights", lambda weights: watched(load, noted(weights))),
        mock.patch.object(ThreadPoolExecutor, "submit", submit_watched),
    ):
        yield
    unread.update(*waiting.values())


class _Reads(TorchDispatchMode):
    def __init__(self, waiting: _Waiting) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._waiting = waiting

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        for address in _storages((args, kwargs)) - _storages(result):  # taking a view reads nothing
            self._waiting.pop(address, None)
        return result


def _storages(values: Any) -> set[int]:
    return {value.untyped_storage().data_ptr() for value in tree_leaves(values) if isinstance(value, Tensor)}
