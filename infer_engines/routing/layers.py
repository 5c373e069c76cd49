"""Finds a model's MoE layers. The engine and the trainer number them alike, in the order of the module tree."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode

from infer_engines.errors import UnsupportedError
from infer_engines.weights.modules import peel

TOPK = (torch.topk, Tensor.topk)


class MoeLayer(NamedTuple):
    """Its router and experts are the modules that it calls, which may be wrappers."""

    path: str
    router: nn.Module
    experts: nn.Module
    num_experts: int


class RouterMode(TorchFunctionMode):
    """Sees the functions that a router calls. One hook enters it and another leaves it, and either may be skipped."""

    def enter(self, *hook_arguments: object) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]

    def leave(self, *hook_arguments: object) -> None:
        if _get_current_function_mode() is self:
            self.__exit__(None, None, None)


def moe_layers(model: nn.Module) -> list[MoeLayer]:
    """Raises `UnsupportedError` if there are none, or if one is of another form than transformers' usual one."""
    if not (layers := [*_layers_in(model, "")]):
        raise UnsupportedError("it has no MoE layer with a router and an experts module")
    return layers


def indices_among(args: Sequence[object], kwargs: Mapping[str, object]) -> Tensor | None:
    """The chosen experts in a call of an experts module, [tokens, top_k]. Some take weighted inputs instead."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Tensor) and value.dtype in (torch.int64, torch.int32):
            return value
    return None


def _layers_in(module: nn.Module, path: str) -> Iterator[MoeLayer]:
    children: dict[str, Any] = {name: each for name, each in peel(module).plain._modules.items() if each is not None}
    if "experts" in children:
        router = children.get("router", children.get("gate"))
        count = getattr(peel(children["experts"]).plain, "num_experts", None)
        if router is None or not isinstance(count, int):
            raise UnsupportedError(f"{path} does not have one router beside one module for all of its experts")
        yield MoeLayer(path, router, children["experts"], count)
    else:
        for name, child in children.items():
            yield from _layers_in(child, f"{path}.{name}".removeprefix("."))
