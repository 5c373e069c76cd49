"""Finds out what a module computes, by running a copy of it on random numbers on the CPU.

float32 shows the formula. For kernels that keep a module's roundings, bfloat16 then shows where those are.
"""

import copy
import inspect
import itertools
from collections.abc import Callable
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PretrainedConfig

from infer_engines.backends.native.attention.rotation import rotate_halves
from infer_engines.backends.native.fusions.forms import ACTIVATIONS, NormForm, gated_experts

_CONSTANTS = int, float, str, Enum, torch.dtype, torch.device, PretrainedConfig
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_HIDDEN = object()


def without_state(module: Any) -> Any:
    """A copy that fails if it uses a buffer, a plain tensor or another object, whose value may be neutral just now."""
    clone = object.__new__(type(module))
    for name, value in vars(module).items():
        vars(clone)[name] = value if name in _OF_EVERY_MODULE or _is_code_or_constant(value) else _HIDDEN
    clone._buffers = {name: None if buffer is None else _HIDDEN for name, buffer in module._buffers.items()}
    clone._modules = {name: None if child is None else without_state(child) for name, child in module._modules.items()}
    return clone


def _is_code_or_constant(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_code_or_constant, value.values() if isinstance(value, dict) else value))
    return value is None or callable(value) or isinstance(value, _CONSTANTS)


def inputs_of(module: Any) -> int:
    return len(inspect.signature(module.forward).parameters)


def as_rms_norm(module: Any, with_roundings: bool) -> NormForm | None:
    if any(parameter is not None for name, parameter in module._parameters.items() if name != "weight"):
        return None
    clone, width, is_gated = copy.copy(module), len(module.weight), inputs_of(module) == 2

    def follows(form: NormForm, x: Tensor) -> bool:
        clone._parameters = module._parameters | {"weight": (weight := random(width).to(x.dtype))}
        gates = [x.flip(-1, -2)] * is_gated
        return computes(partial(clone.forward, x, *gates), form.compute(x, weight, *gates))

    for offset, epsilon in itertools.product((0.0, 1.0), (v for v in vars(module).values() if type(v) is float)):
        if follows(form := NormForm(offset, epsilon, is_gated), spread(width)):
            forms = form, form._replace(rounds_early=True)
            return next((form for form in forms if not with_roundings or follows(form, _rounded(width))), None)
    return None


def as_gated_mlp(module: Any, with_roundings: bool) -> tuple[str, ...] | None:
    """The names of its activation, and of its gate, up and down layers."""
    names = [name for name, child in module._modules.items() if type(child) is nn.Linear]
    if len(names) != 3 or len(list(module.parameters())) != sum(
        len(list(module._modules[n].parameters())) for n in names
    ):
        return None
    clone = copy.copy(module)

    def follows(x: Tensor, activation: str, *order: str) -> bool:
        gate, up, down = layers = [partial(functional.linear, weight=each) for each in random(3, 8, 8).to(x.dtype)]
        clone._modules = module._modules | dict(zip(order, layers, strict=True))
        return computes(partial(clone.forward, x), down(ACTIVATIONS[activation](gate(x)) * up(x)))

    for activation, order in itertools.product(ACTIVATIONS, itertools.permutations(names)):
        if follows(spread(8), activation, *order):
            return (activation, *order) if not with_roundings or follows(_rounded(8), activation, *order) else None
    return None


def as_gated_experts(module: Any) -> tuple[str, ...] | None:
    """The names of the weights that `KernelSet.experts` takes."""
    if len(names := [name for name, _ in module.named_parameters()]) != 2 or list(module.buffers()):
        return None
    count, width, inner = len(module.get_parameter(names[0])), 24, 8
    x = spread(width).flatten(0, 2).repeat(count // 30 + 1, 1)  # enough tokens to reach every expert
    chosen = (torch.arange(len(x), device="cpu")[:, None] + torch.arange(2, device="cpu")) % count
    shares, gate_up, down = random(len(x), 2), random(count, 2 * inner, width), random(count, width, inner)
    clone, expected = copy.copy(module), gated_experts(x, chosen, shares, gate_up, down)
    for order in itertools.permutations(names):
        clone._parameters = module._parameters | dict(zip(order, (gate_up, down), strict=True))
        if computes(partial(clone.forward, x, chosen, shares), expected):
            return order
    return None


def rotates_halves(rotary: Callable[..., Any], dim: int, rotated: int, with_roundings: bool) -> bool:
    def follows(dtype: torch.dtype) -> bool:
        both, (cos, sin) = random(2, 1, 2, 3, dim).to(dtype), random(2, 1, 3, rotated).to(dtype)
        return computes(lambda: torch.stack(rotary(*both, cos, sin)), rotate_halves(both, cos, sin))

    return follows(torch.float32) and (not with_roundings or follows(torch.bfloat16))


def random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32, device="cpu")


def spread(width: int) -> Tensor:
    """Rows from tiny to huge, so that an epsilon or a clamp shows."""
    return random(1, 3, 10, width) * torch.logspace(-5, 4, 10, dtype=torch.float32, device="cpu")[:, None]


def _rounded(width: int) -> Tensor:
    return random(1, 3, 10, width).bfloat16()


def computes(compute: Callable[[], Any], expected: Tensor) -> bool:
    try:
        with torch.no_grad():
            found = compute()
        if (found.shape, found.dtype) != (expected.shape, expected.dtype):
            return False
        if expected.dtype is torch.bfloat16:  # one rounding more or fewer changes about a quarter of the values
            return bool((found != expected).float().mean() < 0.01)
        return bool(((found - expected).abs().amax(-1) <= 1e-5 * expected.abs().amax(-1)).all())
    except Exception:  # it is some other kind of module
        return False
