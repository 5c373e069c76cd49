"""Makes a view of a model compute under `InvariantMode`, and fits its attention to the kernel."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from infer_engines import devices
from infer_engines.backends.native.attention.interface import PagedAttention
from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.deterministic.mode import InvariantMode
from infer_engines.backends.native.deterministic.operators import InvariantOperators
from infer_engines.models.lora_forward import LoraForward, lora_forward_of

_LANES = 16  # the C attention takes whole vectors


def make_invariant_(view: Any, operators: InvariantOperators) -> None:
    """After the kernels."""
    for forward in filter(None, map(lora_forward_of, view.modules())):
        if any(scale is not None for scale in forward.output_scales):  # DoRA's norms are sums too
            with torch.inference_mode(), InvariantMode(operators):
                forward.output_scales = [lora.output_scale(forward.layer.weight.detach()) for lora in forward.loras]
    for module in (view.get_input_embeddings(), view):  # a step with images calls the first on its own
        if adapted := lora_forward_of(module):
            vars(module)["forward"] = _InvariantLoraForward(**vars(adapted), operators=operators)
        else:  # of a copy, since a cycle would keep the weights after they are dropped
            vars(module)["forward"] = partial(_run, operators, copy.copy(module).forward)


@dataclass(eq=False)
class _InvariantLoraForward(LoraForward):
    operators: InvariantOperators

    def __call__(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        with InvariantMode(self.operators):
            return super().__call__(x, *arguments, **options)


def _run(operators: InvariantOperators, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if "paged_attention" in kwargs and not devices.is_cuda(kwargs["position_ids"].device):
        kwargs["paged_attention"] = _PaddedAttention(kwargs["paged_attention"])
    with InvariantMode(operators):
        return forward(*args, **kwargs)


def padded_shapes(shapes: Sequence[LayerShape], device: torch.device) -> list[LayerShape]:
    """Plain PyTorch's attention is not invariant, so on a CPU the heads are widened until the kernel takes them."""
    widths = [_padded_width(shape.key_dim, shape.value_dim) for shape in shapes]
    padded = [replace(shape, key_dim=width, value_dim=width) for shape, width in zip(shapes, widths, strict=True)]
    return [*shapes] if devices.is_cuda(device) else padded


def _padded_width(key_dim: int, value_dim: int) -> int:
    return -(-max(key_dim, value_dim) // _LANES) * _LANES


@dataclass
class _PaddedAttention:
    inner: PagedAttention

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        key_dim, value_dim = key.shape[3], value.shape[3]
        if key_dim == value_dim == (width := _padded_width(key_dim, value_dim)):
            return self.inner.attend(module, query, key, value, options)
        query, key, value = (functional.pad(each, (0, width - each.shape[3])) for each in (query, key, value))
        options = options | {"scaling": options.get("scaling") or key_dim**-0.5}
        return self.inner.attend(module, query, key, value, options)[..., :value_dim].contiguous()
