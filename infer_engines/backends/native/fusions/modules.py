"""Puts a device's kernel in the place of each RMS norm, gated MLP, set of experts, rotary embedding and decoder layer.

No architecture is named. Each kind of module is tested on random numbers, and replaced only if it computes what the
kernel does.
"""

import copy
import weakref
from collections.abc import Callable, Container
from types import FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from infer_engines.backends.native.fusions import matching
from infer_engines.backends.native.fusions.decoder_layer import DecoderLayerForm, as_decoder_layer
from infer_engines.backends.native.fusions.forms import NormForm
from infer_engines.backends.native.fusions.rebinding import rebind
from infer_engines.backends.native.graphs.module_signature import hooks_of, signature_of
from infer_engines.weights.trees import home_of

Forward = Callable[..., Any]

_ROTARY = "apply_rotary_pos_emb"  # the function that transformers' attention modules look up among their globals
# One renames keywords that the model itself never uses. The other sends that function to a kernel from the hub.
_HARMLESS_DECORATORS = ("transformers.utils.deprecation", "kernels.")


class KernelSet(Protocol):
    """One device's kernels for `forms` and `rotate_halves`. They read each weight where it lies, at every call."""

    dtype: torch.dtype
    keeps_roundings: bool  # then a module that rounds elsewhere than its kernel is left alone

    def takes_norm(self, weight: Tensor) -> bool: ...

    def rms_norm(self, x: Tensor, weight: Tensor, form: NormForm, gate: Tensor | None = None) -> Tensor: ...

    def gated_mlp(self, activation: str, gate: Any, up: Any, down: Any, own: Forward) -> Forward | None:
        """A `forward` over these three layers, which leaves to `own` the inputs that it cannot take."""

    def decoder_layer(self, layer: Any, form: DecoderLayerForm) -> Forward | None:
        """A `forward` for the whole layer. It is not asked of kernels that keep the roundings."""

    def rotate(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """query, key: [1, heads, tokens, dim]; cos, sin: [1, tokens, up to dim], contiguous"""

    def takes_experts(self, gate_up: Tensor, down: Tensor) -> bool:
        """gate_up: [experts, 2 * inner, width], with the gate's rows first; down: [experts, width, inner]"""

    def experts(self, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        """The sum of each token's SiLU-gated experts. x: [tokens, width]; chosen, shares: [tokens, top_k]"""

    def other_experts(self, module: Any) -> Forward | None:
        """For experts of any other form, a function to call in place of their class's `forward`."""


class Fusions:
    def __init__(self, kernels: KernelSet) -> None:
        self._kernels = kernels
        self._matches: dict[object, Any] = {}

    def use_in_(self, view: Any) -> None:
        """After the linear layers have theirs."""
        for module in view.modules():
            kinds = self._decoder_layer, self._norm, self._mlp, self._experts, self._rotary
            if "forward" not in vars(module) and (fused := next(filter(None, (kind(module) for kind in kinds)), None)):
                vars(module)["forward"] = fused

    def _decoder_layer(self, module: Any) -> Forward | None:
        if self._kernels.keeps_roundings or "self_attn" not in module._modules:
            return None
        _, *parts = module.modules()
        if any(hooks_of(part) or ("forward" in vars(part) and type(part) is not nn.Linear) for part in parts):
            return None
        form = self._match(as_decoder_layer, module, inputs=range(2, 20))
        return form and self._kernels.decoder_layer(module, form)

    def _norm(self, module: Any) -> Forward | None:
        kernels, weight = self._kernels, module._parameters.get("weight")
        if weight is None or weight.ndim != 1 or module._modules or module._buffers or not kernels.takes_norm(weight):
            return None
        if not (form := self._match(matching.as_rms_norm, module, kernels.keeps_roundings, inputs=(1, 2))):
            return None
        rms_norm, own, width, dtype = kernels.rms_norm, _shallow_copy(module).forward, len(weight), weight.dtype

        def norm(x: Tensor) -> Any:
            fits = x.dtype is weight.dtype is dtype and x.shape[-1] == width
            return rms_norm(x, weight, form) if fits else own(x)

        def gated_norm(*inputs: Any, **options: Any) -> Any:
            if len(inputs) == 2 and not options and type(inputs[1]) is Tensor:
                x, gate = inputs
                if x.dtype is gate.dtype is weight.dtype is dtype and x.shape == gate.shape and x.shape[-1] == width:
                    return rms_norm(x, weight, form, gate)
            return own(*inputs, **options)

        return gated_norm if form.is_gated else norm

    def _mlp(self, module: Any) -> Forward | None:
        children = list(module._modules.values())
        if len(children) != 4 or any(child is None or hooks_of(child) for child in children):
            return None
        if not (names := self._match(matching.as_gated_mlp, module, self._kernels.keeps_roundings, inputs=(1,))):
            return None
        gate, up, down = (module._modules[name] for name in names[1:])
        return self._kernels.gated_mlp(names[0], gate, up, down, _shallow_copy(module).forward)

    def _experts(self, module: Any) -> Forward | None:
        kernels, reference = self._kernels, weakref.ref(module)
        names, other = self._gated_experts(module), kernels.other_experts(module)
        if not (names or other):
            return None

        def experts(*inputs: Any, **options: Any) -> Any:
            live: Any = reference()
            if names and len(inputs) == 3 and not options:
                gate_up, down = (getattr(live, name) for name in names)  # PEFT swaps them for the length of a call
                x, chosen, shares = inputs
                if kernels.takes_experts(gate_up, down) and x.ndim == chosen.ndim == 2 and x.dtype is kernels.dtype:
                    return kernels.experts(x, chosen, shares, gate_up, down)
            return (other or type(live).forward)(live, *inputs, **options)

        return experts

    def _gated_experts(self, module: Any) -> Any:
        weights = [weight for weight in module._parameters.values() if weight is not None]
        if len(weights) != 2 or any(weight.ndim != 3 for weight in weights):
            return None
        if any(child is not None and hooks_of(child) for child in module._modules.values()):
            return None
        return self._match(matching.as_gated_experts, module, inputs=(3,))

    def _rotary(self, module: Any) -> Forward | None:
        forward = type(module).forward
        while hasattr(forward, "__wrapped__") and home_of(forward).startswith(_HARMLESS_DECORATORS):
            forward = forward.__wrapped__
        if not isinstance(forward, FunctionType) or _ROTARY not in forward.__code__.co_names:
            return None
        if (own := forward.__globals__.get(_ROTARY)) is None:
            return None
        if (forward, own) not in self._matches:
            self._matches[forward, own] = rebind(forward, {_ROTARY: _rotary_on(self._kernels, own)})
        return MethodType(self._matches[forward, own], _shallow_copy(module))

    def _match(self, test: Callable[..., Any], module: Any, *options: object, inputs: Container[int]) -> Any:
        """What `test` finds out about a module whose `forward` has one of these numbers of parameters."""
        shapes = [(name, parameter.shape) for name, parameter in module.named_parameters()]
        if (key := (test, *map(signature_of, module.modules()), *shapes)) not in self._matches:
            may_match = matching.inputs_of(module) in inputs
            self._matches[key] = test(matching.without_state(module), *options) if may_match else None
        return self._matches[key]


def _shallow_copy(module: Any) -> Any:
    """A `forward` that referred to its own module would be a cycle, and keep the weights after they are dropped."""
    return copy.copy(module)


def _rotary_on(kernels: KernelSet, own: Forward) -> Forward:
    is_same: dict[tuple[int, int], bool] = {}  # by the width of a head, and of the part that is rotated

    def rotary(*arguments: Any, **options: Any) -> Any:
        if len(arguments) == 4 and not options and _can_rotate(kernels.dtype, *arguments):
            query, key, cos, sin = arguments
            if (widths := (query.shape[3], cos.shape[2])) not in is_same:
                with _disable_current_modes():  # the trial is on the CPU, and no part of the pass
                    is_same[widths] = matching.rotates_halves(own, *widths, kernels.keeps_roundings)
            if is_same[widths]:
                return kernels.rotate(query, key, cos, sin)
        return own(*arguments, **options)

    return rotary


def _can_rotate(dtype: torch.dtype, query: Any, key: Any, cos: Any, sin: Any) -> bool:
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
        and query.dtype is key.dtype is cos.dtype is sin.dtype is dtype
        and cos.is_contiguous()
        and sin.is_contiguous()
    )
