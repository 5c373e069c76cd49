"""Finds out whether a step's Python depends on the values in its tensors, which a replay could not follow."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_READS = {"tolist", "numpy", "__array__", "item", "_local_scalar_dense", "is_nonzero", "equal", "allclose"}
_SHAPED_BY_VALUES = {
    "nonzero",
    "nonzero_numpy",
    "argwhere",
    "masked_select",
    "bincount",
    "_unique2",
    "unique_consecutive",
}


class HostReadError(RuntimeError):
    def __init__(self, operator: str) -> None:
        super().__init__(f"the model reads its tensors on the host (in {operator})")


@contextlib.contextmanager
def host_reads_refused() -> Iterator[None]:
    with _Methods(), _Operators():  # type: ignore[no-untyped-call]
        yield


class _Methods(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := getattr(function, "__name__", "")) in _READS:
            raise HostReadError(name)
        return function(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name in _READS or name in _SHAPED_BY_VALUES or _reads_with(name, args, kwargs or {}):
            raise HostReadError(name)
        return operator(*args, **kwargs or {})


def _reads_with(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    match name:
        case "where" | "one_hot":
            return len(args) == 1
        case "index" | "index_put" | "index_put_":
            return any(map(_is_mask, tree_leaves(args[1])))
        case "repeat_interleave":
            return isinstance(args[:2][-1], Tensor) and kwargs.get("output_size") is None
        case "_grouped_mm":  # a CPU's replay runs the loop over the groups again
            return args[0].is_cuda and not has_grouped_mm_kernel(args[1])
        case "grouped_mm_fallback":  # transformers' own loop
            return bool(args[0].is_cuda)
    return False


def has_grouped_mm_kernel(weight: Tensor) -> bool:
    """Whether torch's grouped matmul stays on the GPU. Otherwise it loops over the groups on the host."""
    is_built = weight.is_cuda and torch.version.hip is None and torch.__version__ >= "2.11"
    return is_built and weight.dtype is torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)


def _is_mask(index: object) -> bool:
    return isinstance(index, Tensor) and index.dtype is torch.bool
