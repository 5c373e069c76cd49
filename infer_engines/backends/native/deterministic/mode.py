"""Runs a model's own PyTorch code so that no token's bits depend on the others.

torch picks the order of a sum by the sizes and the threads. On a CPU it also computes functions such as `exp` one way
in whole vectors and another way at the end of each thread's share. So each operator must be known to be exact, or
have a replacement, or be made of those that do. Any other raises.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from infer_engines.backends.native.deterministic import primitives
from infer_engines.backends.native.deterministic.formulas import FORMULAS
from infer_engines.backends.native.deterministic.operators import POINTWISE, InvariantOperators
from infer_engines.errors import UnsupportedError

# These move, choose or compare values, or round each result once, as IEEE 754 says.
_EXACT = """
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones ones_like new_ones full
    full_like new_full scalar_tensor arange linspace eye lift_fresh_copy fill zero set resize record_stream
    _to_copy copy clone cat stack repeat roll flip tril triu constant_pad_nd _unsafe_view unsafe_split complex
    squeeze unsqueeze transpose t embedding index index_select gather masked_select index_copy index_fill masked_fill
    masked_scatter where pixel_shuffle pixel_unshuffle im2col _local_scalar_dense equal nonzero histc bucketize
    searchsorted eq ne lt le gt ge isnan isinf any all logical_and logical_or logical_not max min amax amin argmax
    argmin maximum minimum clamp clamp_min clamp_max relu hardtanh nan_to_num neg abs sign floor ceil round trunc div
    reciprocal floor_divide remainder fmod _assert_async
"""
# And these in their plain form, which each test tells from the positional and the keyword arguments.
_EXACT_IF: dict[str, Callable[[Any, dict[str, Any]], bool]] = {
    **dict.fromkeys(["add", "sub", "rsub"], lambda args, kwargs: kwargs.get("alpha", (*args, 1)[2]) == 1),
    "mul": lambda args, _: not any(isinstance(each, Tensor) and each.is_complex() for each in args),
    "sort": lambda _, kwargs: bool(kwargs.get("stable")),
    "randn": lambda _, kwargs: kwargs.get("generator") is not None,  # as in the trial of a fusion at its first call
    "topk": lambda args, _: args[0].is_cpu,  # which takes each row alone, and breaks ties as the trainer does
    "scatter": lambda _, kwargs: "reduce" not in kwargs,
    "index_put": lambda args, _: not any(args[3:]),
}
_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    "linear": primitives.linear,
    "sum": primitives.total,
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], primitives.matmul),
    **dict.fromkeys(["_grouped_mm", "grouped_mm_fallback"], primitives.grouped_matmul),
    **{name: partial(primitives.pointwise, name) for name in POINTWISE},
}


class NotInvariantError(UnsupportedError):
    """A model needs something that `deterministic=True` lacks."""


class InvariantMode(TorchDispatchMode):
    def __init__(self, operators: InvariantOperators) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operators = operators

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """No step runs inside torch.compile, and the guard against that takes time in each operator."""
        return False

    def __enter__(self) -> None:
        """torch's own also sets flags for the whole process, under which a trainer's thread would compile nothing."""
        torch._C._push_on_torch_dispatch_stack(self)  # noqa: SLF001

    def __exit__(self, *error: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)  # noqa: SLF001

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_exact, is_in_place, is_composite = _describe(operator)
        kwargs = kwargs or {}
        if is_exact or (name in _EXACT_IF and _EXACT_IF[name](args, kwargs)):
            return operator(*args, **kwargs)
        if not _has_floats((args, kwargs)) and not _has_floats(result := operator(*args, **kwargs)):
            return result
        if is_composite and not _is_replaced(name, operator):
            with self:
                return operator.decompose(*args, **kwargs)
        out = kwargs.pop("out", None)
        try:
            result = self._replace(name, args, kwargs)
        except NotImplementedError:
            dtype = next((f" in {each.dtype}" for each in tree_leaves(args) if isinstance(each, Tensor)), "")
            raise NotInvariantError(
                f"the model calls {operator}{dtype}, of which deterministic=True has no batch-invariant form"
            ) from None
        if out is not None:
            return out.resize_(result.shape).copy_(result)
        return args[0].copy_(result) if is_in_place else result

    def _replace(self, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _PRIMITIVES and not (name == "pow" and _is_small_power(*args)):
            return _PRIMITIVES[name](self._operators, *args, **kwargs)
        if name not in FORMULAS:
            raise NotImplementedError
        with self:
            return FORMULAS[name](*args, **kwargs)


@cache
def _describe(operator: Any) -> tuple[str, bool, bool, bool]:
    whole = operator.overloadpacket.__name__
    name = whole if whole.endswith("__") else whole.removesuffix("_")
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")  # noqa: SLF001
    return name, operator.is_view or name in _EXACT.split(), name != whole, is_composite


def _is_replaced(name: str, operator: Any) -> bool:
    """The older signatures of `var` and `std` lead to the one that has a formula."""
    return (name in _PRIMITIVES or name in FORMULAS) and (name not in ("var", "std") or "correction" in str(operator))


def _is_small_power(base: object, exponent: object) -> bool:
    return isinstance(exponent, int | float) and exponent in (2, 3)


def _has_floats(values: object) -> bool:
    if isinstance(values, Tensor):
        return values.is_floating_point() or values.is_complex()
    each = values.values() if isinstance(values, dict) else values if isinstance(values, list | tuple) else ()
    return any(map(_has_floats, each))
