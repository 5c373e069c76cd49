"""Puts a kernel in the place of each RMS norm, gated MLP, set of experts and rotary embedding.

No architecture is named. Each kind of module is tested on random numbers, and replaced only if it computes what the
kernel does.
"""

import copy
import inspect
import itertools
import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from infer_engines.backends.native.cpu.kernels import KernelLora, Kernels
from infer_engines.backends.native.cpu.linears import KERNEL, FastLinear, FastLoraLinear, size_class
from infer_engines.backends.native.graphs.module_signature import hooks_of, signature_of
from infer_engines.weights.trees import home_of

_ROTARY = "apply_rotary_pos_emb"  # the function that transformers' attention modules look up among their globals
# One renames keywords that the model itself never uses. The other sends that function to a kernel from the hub.
_HARMLESS_DECORATORS = ("transformers.utils.deprecation", "kernels.")


class Fusions:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._matches: dict[object, Any] = {}

    def use_in_(self, view: Any) -> None:
        """After the linear layers have theirs."""
        for module in view.modules():
            if "forward" not in vars(module) and (
                fused := self._norm(module) or self._mlp(module) or self._experts(module) or self._rotary(module)
            ):
                vars(module)["forward"] = fused

    def _norm(self, module: Any) -> Callable[..., Tensor] | None:
        weight = module._parameters.get("weight")
        if weight is None or weight.ndim != 1 or module._modules or module._buffers or not self._kernels.takes(weight):
            return None
        if not (found := self._match(_as_rms_norm, module, inputs=(1, 2))):
            return None
        rms_norm, own, (offset, epsilon, is_gated) = self._kernels.rms_norm, _shallow_copy(module).forward, found
        width, dtype = len(weight), weight.dtype

        def norm(x: Tensor) -> Tensor:
            fits = x.dtype is weight.dtype is dtype and x.shape[-1] == width
            return rms_norm(x, weight, offset, epsilon) if fits else own(x)

        def gated_norm(*inputs: Any, **options: Any) -> Any:
            if len(inputs) == 2 and not options and type(inputs[1]) is Tensor:
                x, gate = inputs
                if x.dtype is gate.dtype is weight.dtype is dtype and x.shape == gate.shape and x.shape[-1] == width:
                    return rms_norm(x, weight, offset, epsilon, gate)
            return own(*inputs, **options)

        return gated_norm if is_gated else norm

    def _mlp(self, module: Any) -> Callable[[Tensor], Tensor] | None:
        children = list(module._modules.values())
        if len(children) != 4 or any(child is None or hooks_of(child) for child in children):
            return None
        if not (names := self._match(_as_gated_mlp, module, inputs=(1,))):
            return None
        gate, up, down = (module._modules[name] for name in names)
        (gate_base, gate_lora), (up_base, up_lora) = _base_and_lora(gate), _base_and_lora(up)
        if not (isinstance(gate_base, FastLinear) and isinstance(up_base, FastLinear)):
            return None
        fuses = [
            gate.weight.shape == up.weight.shape and a == b == KERNEL
            for a, b in zip(gate_base.names, up_base.names, strict=True)
        ]
        linear, own = self._kernels.linear, _shallow_copy(module).forward
        operands = up.weight, up.bias, gate.weight, gate.bias, up_lora, gate_lora
        return lambda x: down.forward(linear(x, *operands)) if fuses[size_class(x)] else own(x)

    def _experts(self, module: Any) -> Callable[..., Any] | None:
        weights = {name: weight for name, weight in module._parameters.items() if weight is not None}
        if len(weights) != 2 or any(weight.ndim != 3 for weight in weights.values()):
            return None
        if any(child is not None and hooks_of(child) for child in module._modules.values()):
            return None
        if not (names := self._match(_as_gated_experts, module, inputs=(3,))):
            return None
        kernels, reference = self._kernels, weakref.ref(module)

        def experts(*inputs: Any, **options: Any) -> Any:
            live: Any = reference()
            gate_up, down = (getattr(live, name) for name in names)  # PEFT swaps them for the length of a call
            if len(inputs) == 3 and not options and kernels.takes_experts(gate_up, down):
                x, chosen, shares = inputs
                if x.ndim == chosen.ndim == 2 and x.dtype is kernels.dtype:
                    return kernels.experts(x, chosen, shares, gate_up, down)
            return type(live).forward(live, *inputs, **options)

        return experts

    def _rotary(self, module: Any) -> Callable[..., Any] | None:
        forward = type(module).forward
        while hasattr(forward, "__wrapped__") and home_of(forward).startswith(_HARMLESS_DECORATORS):
            forward = forward.__wrapped__
        if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
            return None
        if (own := forward.__globals__.get(_ROTARY)) is None:
            return None
        if (forward, own) not in self._matches:
            self._matches[forward, own] = _with_rotary_kernel(forward, own, self._kernels)
        return MethodType(self._matches[forward, own], _shallow_copy(module))

    def _match(self, test: Callable[[Any], Any], module: Any, inputs: tuple[int, ...]) -> Any:
        """What `test` finds out about a module whose `forward` has one of these numbers of parameters."""
        shapes = [(name, parameter.shape) for name, parameter in module.named_parameters()]
        if (key := (test, *map(signature_of, module.modules()), *shapes)) not in self._matches:
            self._matches[key] = test(module) if _inputs_of(module) in inputs else None
        return self._matches[key]


def _inputs_of(module: Any) -> int:
    return len(inspect.signature(module.forward).parameters)


def _base_and_lora(layer: Any) -> tuple[object, KernelLora | None]:
    forward = layer.forward
    return (forward.base, forward.lora) if isinstance(forward, FastLoraLinear) else (forward, None)


def _shallow_copy(module: Any) -> Any:
    """A `forward` that referred to its own module would be a cycle, and keep the weights after they are dropped."""
    return copy.copy(module)


def _as_rms_norm(module: Any) -> tuple[float, float, bool] | None:
    """What it adds to its weight and to the mean square, and whether the SiLU of a second input gates its result."""
    if any(parameter is not None for name, parameter in module._parameters.items() if name != "weight"):
        return None
    clone, x = copy.copy(module), _spread(len(module.weight))
    clone._parameters = module._parameters | {"weight": (weight := _random(len(module.weight)))}
    gates = [x.flip(-1, -2)] * (_inputs_of(module) - 1)
    factor = functional.silu(gates[0]) if gates else 1
    for offset, epsilon in itertools.product((0.0, 1.0), (v for v in vars(module).values() if type(v) is float)):
        normed = x * (x.square().mean(-1, keepdim=True) + epsilon).rsqrt() * (weight + offset)
        if _computes(partial(clone.forward, x, *gates), normed * factor):
            return offset, epsilon, bool(gates)
    return None


def _as_gated_mlp(module: Any) -> tuple[str, ...] | None:
    """The names of its gate, up and down layers."""
    names = [name for name, child in module._modules.items() if type(child) is nn.Linear]
    if len(names) != 3 or len(list(module.parameters())) != sum(
        len(list(module._modules[n].parameters())) for n in names
    ):
        return None
    clone, x = copy.copy(module), _spread(8)
    layers = {
        name: partial(functional.linear, weight=weight) for name, weight in zip(names, _random(3, 8, 8), strict=True)
    }
    clone._modules = module._modules | layers
    for gate, up, down in itertools.permutations(names):
        if _computes(partial(clone.forward, x), layers[down](functional.silu(layers[gate](x)) * layers[up](x))):
            return gate, up, down
    return None


def _as_gated_experts(module: Any) -> tuple[str, ...] | None:
    """The names of the weights that `Kernels.experts` takes."""
    if len(names := [name for name, _ in module.named_parameters()]) != 2 or list(module.buffers()):
        return None
    count, width, inner = len(module.get_parameter(names[0])), 24, 8
    x = _spread(width).flatten(0, 2).repeat(count // 30 + 1, 1)  # enough tokens to reach every expert
    chosen = (torch.arange(len(x), device="cpu")[:, None] + torch.arange(2, device="cpu")) % count
    shares, gate_up, down = _random(len(x), 2), _random(count, 2 * inner, width), _random(count, width, inner)
    gate, up = (gate_up[chosen] @ x[:, None, :, None]).chunk(2, 2)
    expected = ((down[chosen] @ (functional.silu(gate) * up))[..., 0] * shares[..., None]).sum(1)
    clone = copy.copy(module)
    for order in itertools.permutations(names):
        clone._parameters = module._parameters | dict(zip(order, (gate_up, down), strict=True))
        if _computes(partial(clone.forward, x, chosen, shares), expected):
            return order
    return None


def _with_rotary_kernel(forward: FunctionType, own: Callable[..., Any], kernels: Kernels) -> FunctionType:
    """The same code over a copy of its globals, so that the trainer's class is not touched."""
    is_same: dict[tuple[int, int], bool] = {}  # by the width of a head, and of the part that is rotated

    def rotary(*arguments: Any, **options: Any) -> Any:
        if len(arguments) == 4 and not options and _can_rotate(kernels, *arguments):
            query, key, cos, sin = arguments
            if (widths := (query.shape[3], cos.shape[2])) not in is_same:
                is_same[widths] = _rotates_halves(own, *widths)
            if is_same[widths]:
                return kernels.rotate(query, cos, sin), kernels.rotate(key, cos, sin)
        return own(*arguments, **options)

    scope = forward.__globals__ | {_ROTARY: rotary}
    clone = FunctionType(forward.__code__, scope, forward.__name__, forward.__defaults__, forward.__closure__)
    clone.__kwdefaults__ = forward.__kwdefaults__
    return clone


def _can_rotate(kernels: Kernels, query: Any, key: Any, cos: Any, sin: Any) -> bool:
    if not (
        type(query) is type(key) is type(cos) is type(sin) is Tensor and query.ndim == key.ndim == 4 and cos.ndim == 3
    ):
        return False
    (batch, _, tokens, dim), (key_batch, _, key_tokens, key_dim), rotated = query.shape, key.shape, cos.shape[2]
    return bool(
        (batch, key_batch, key_tokens, key_dim) == (1, 1, tokens, dim)
        and cos.shape == sin.shape == (1, tokens, rotated)
        and rotated <= dim
        and rotated % 2 == 0
        and query.dtype is key.dtype is cos.dtype is sin.dtype is kernels.dtype
        and cos.is_contiguous()
        and sin.is_contiguous()
    )


def _rotates_halves(rotary: Callable[..., Any], dim: int, rotated: int) -> bool:
    both, (cos, sin) = _random(2, 1, 2, 3, dim), _random(2, 1, 3, rotated)
    first, second, rest = both.split([rotated // 2, rotated // 2, dim - rotated], -1)
    expected = torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)
    return _computes(lambda: torch.stack(rotary(*both, cos, sin)), expected)


def _random(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)), dtype=torch.float32, device="cpu")


def _spread(width: int) -> Tensor:
    """Rows from tiny to huge, so that an epsilon or a clamp shows."""
    return _random(1, 3, 10, width) * torch.logspace(-5, 4, 10, dtype=torch.float32, device="cpu")[:, None]


def _computes(compute: Callable[[], Any], expected: Tensor) -> bool:
    try:
        with torch.no_grad():
            found = compute()
        gaps = (found - expected).abs().amax(-1)
        return bool(found.shape == expected.shape and (gaps <= 1e-5 * expected.abs().amax(-1)).all())
    except Exception:  # it is some other kind of module
        return False
