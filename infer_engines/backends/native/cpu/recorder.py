"""A step recorded as a list of calls on fixed memory: to a CPU what a CUDA graph is to a GPU.

With few sequences, the model's own Python takes a quarter of a step, since the weights push it out of the caches.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty"}
_WITH_OUT: dict[object, Any] = {torch.ops.aten.add.Tensor: torch.add, torch.ops.aten.mul.Tensor: torch.mul}

_recording: ContextVar["_Tape | None"] = ContextVar("recording", default=None)


class CpuRecorder:
    largest_batch = 8  # past it, the padding and the capture cost more than the Python
    largest_mixed_step = 0

    @staticmethod
    def waits_refused() -> AbstractContextManager[None]:
        return nullcontext()

    def capture(self, step: Callable[[], None]) -> Callable[[], object]:
        token = _recording.set(tape := _Tape())
        try:
            with tape:
                step()
        finally:
            _recording.reset(token)
        return tape.replay


def launch(kernel: Callable[..., object], *arguments: object) -> None:
    """Calls a function that torch does not see, and has each replay of the step being recorded call it too."""
    kernel(*arguments)
    if tape := _recording.get():
        tape.calls.append(partial(kernel, *arguments))


class _Tape(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[Callable[[], object]] = []
        self._kept: list[object] = []  # the kernels have only the addresses of these

    def replay(self) -> None:
        for call in self.calls:
            call()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        inputs, options = _pinned((args, kwargs or {}))
        result = operator(*args, **kwargs or {})
        outputs = _tensors_in(_pinned(result))
        self._kept.append(outputs)
        if operator is torch.ops.aten.lift_fresh.default:  # a constant, which the step may go on to change
            self.calls.append(partial(outputs[0].copy_, result.clone()))
        elif operator._schema.is_mutable:  # noqa: SLF001
            if torch.Tag.inplace_view not in operator.tags:
                self.calls.append(partial(operator, *inputs, **options))
        elif operator in _WITH_OUT:
            self.calls.append(partial(_WITH_OUT[operator], *inputs, **options, out=outputs[0]))
        elif operator.overloadpacket.__name__ not in _ALLOCATIONS and not _memory_of(outputs) <= _memory_of(inputs):
            self.calls.append(partial(_compute_into, outputs, partial(operator, *inputs, **options)))
        return result


def _compute_into(outputs: list[Tensor], compute: Callable[[], object]) -> None:
    for output, value in zip(outputs, _tensors_in(compute()), strict=True):
        if output.shape != value.shape:
            raise RuntimeError("a shape in the model depends on its input: pass graphs=False")
        output.copy_(value)


def _pinned(values: Any) -> Any:
    """Aliases that keep their memory and shape, whatever becomes of the tensors."""
    return tree_map_only(Tensor, Tensor.detach, values)


def _tensors_in(values: object) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [v for v in tree_leaves(values) if isinstance(v, Tensor)]


def _memory_of(values: object) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in _tensors_in(values) if not tensor.is_mkldnn}
