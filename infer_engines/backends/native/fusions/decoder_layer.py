"""Finds out whether a module is the usual decoder layer: attention and a gated MLP, each after a norm of its input."""

import copy
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infer_engines.backends.native.attention.rotation import rotate_halves
from infer_engines.backends.native.fusions.forms import NormForm
from infer_engines.backends.native.fusions.matching import as_gated_mlp, as_rms_norm, computes, random, spread

# transformers' usual names say which module might be which. Only the test shows that it is.
NORMS = ("input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm")
_PROJECTIONS = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.o_proj")
# Such a layer may hand these on, but reads none of them.
UNREAD = frozenset({"attention_mask", "position_ids", "cache_position"})
_UNREADABLE = object()


class DecoderLayerForm(NamedTuple):
    norms: dict[str, NormForm]  # by name. Those of the queries and keys may be missing
    linears: tuple[str, ...]  # the names of the query, key, value, output, gate, up and down layers
    head_dim: int
    options: dict[str, Any]  # which it passes to its attention


def as_decoder_layer(layer: Any) -> DecoderLayerForm | None:
    modules = dict(layer.named_modules())
    if "mlp" not in modules or any(type(modules.get(n)) is not nn.Linear for n in _PROJECTIONS):
        return None
    mlp, head_dim = as_gated_mlp(layer.mlp, with_roundings=False), getattr(layer.self_attn, "head_dim", None)
    norms = {name: form for name in NORMS if name in modules and (form := _as_plain_norm(modules[name]))}
    if not (mlp and mlp[0] == "silu" and isinstance(head_dim, int) and norms.keys() >= {*NORMS[:2]}):
        return None
    linears = (*_PROJECTIONS, *(f"mlp.{name}" for name in mlp[1:]))
    if {name.rpartition(".")[0] for name, _ in layer.named_parameters()} != {*norms, *linears} or [*layer.buffers()]:
        return None
    if any(len(modules[name].weight) != head_dim for name in NORMS[2:] if name in norms):
        return None
    queries, keys, values = (len(modules[name].weight) for name in _PROJECTIONS[:3])
    if keys != values or keys % head_dim or queries % keys or queries != modules[_PROJECTIONS[-1]].in_features:
        return None
    widths = {name: len(modules[name].weight) for name in (*norms, *_PROJECTIONS)}
    options = _options_if_usual(layer, widths | {"mlp": widths[NORMS[0]]}, head_dim)
    return None if options is None else DecoderLayerForm(norms, linears, head_dim, options)


def _as_plain_norm(module: Any) -> NormForm | None:
    weight = module._parameters.get("weight")
    form = weight is not None and weight.ndim == 1 and not module._modules and as_rms_norm(module, with_roundings=False)
    return form if form and not form.is_gated else None


def _options_if_usual(layer: Any, widths: Mapping[str, int], head_dim: int) -> dict[str, Any] | None:
    """It tests the code between the parts. Each part is replaced by a function that keeps the range of its input."""
    parts = {name: _stand_in(width, seed) for seed, (name, width) in enumerate(widths.items())}
    x = spread(widths["mlp"]).flatten(1, 2)
    cos, sin = random(2, 1, x.shape[1], head_dim)
    options: dict[str, Any] = {}

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query + (key + value.flip(-1)).repeat_interleave(query.shape[1] // key.shape[1], 1)).transpose(1, 2)

    def heads(name: str, normed: Tensor) -> Tensor:
        projected = parts[f"self_attn.{name}_proj"](normed).unflatten(-1, (-1, head_dim))
        return parts.get(f"self_attn.{name}_norm", torch.clone)(projected).transpose(1, 2)

    def usual() -> Tensor:
        query, key, value = (heads(name, parts[NORMS[0]](x)) for name in "qkv")
        attended = attend(rotate_halves(query, cos, sin), rotate_halves(key, cos, sin), value)
        middle = x + parts[_PROJECTIONS[-1]](attended.flatten(2))
        return middle + parts["mlp"](parts[NORMS[1]](middle))

    spy = SimpleNamespace(attend=lambda _, *given: options.update(given[3]) or attend(*given[:3]))
    inputs = dict.fromkeys(UNREAD, _UNREADABLE) | {"position_embeddings": (cos, sin), "paged_attention": spy}
    if not computes(lambda: _with_parts(layer, parts).forward(x.clone(), **inputs), usual()):
        return None
    options = {name: value for name, value in options.items() if value is not _UNREADABLE}
    return options if all(value is None or isinstance(value, int | float) for value in options.values()) else None


def _stand_in(width: int, seed: int) -> Callable[[Tensor], Tensor]:
    picks = torch.randperm(width, generator=torch.Generator().manual_seed(seed), device="cpu")
    return lambda x: 0.7 * x[..., picks % x.shape[-1]] + 0.3 * x[..., picks.flip(0) % x.shape[-1]].abs()


def _with_parts(module: Any, parts: Mapping[str, object], prefix: str = "") -> Any:
    clone = copy.copy(module)
    clone._modules = {
        name: parts.get(prefix + name) or (child and _with_parts(child, parts, f"{prefix}{name}."))
        for name, child in module._modules.items()
    }
    return clone
