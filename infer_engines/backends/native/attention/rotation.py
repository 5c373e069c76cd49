"""Puts off the rotary embedding, so that the attention kernel can apply it as it writes the keys to the cache."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Angles(NamedTuple):
    cos: Tensor  # [1, tokens, up to dim], contiguous
    sin: Tensor


def rotate_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """x: [..., tokens, dim]; cos, sin: [1, tokens, up to dim]"""
    half = cos.shape[2] // 2
    first, second, rest = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)


class PendingRotation(Tensor):
    """Stands for `heads` rotated by `angles`. If the model does more than hand it to attention, PyTorch rotates it.

    The tensor itself is empty, so code that gets past `__torch_function__` cannot take it for the rotated heads.
    """

    heads: Tensor
    angles: Angles

    @classmethod
    def of(cls, heads: Tensor, angles: Angles) -> "PendingRotation":
        pending = torch.empty(0, device="cpu").as_subclass(cls)
        pending.heads, pending.angles = heads, angles
        return pending

    @cached_property
    def rotated(self) -> Tensor:
        return rotate_halves(self.heads, *self.angles)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(cls, _applied, (args, kwargs or {}))
        return function(*args, **kwargs)


def take_rotation(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor, Angles | None]:
    """Plain tensors, and the angles by which both are still to be rotated."""
    if type(query) is PendingRotation and type(key) is PendingRotation and query.angles is key.angles:
        is_untouched = "rotated" not in vars(query) | vars(key)  # or the model may have changed one in place
        if is_untouched:
            return query.heads, key.heads, query.angles
    return _applied(query), _applied(key), None


def _applied(heads: Tensor) -> Tensor:
    return heads.rotated if type(heads) is PendingRotation else heads
