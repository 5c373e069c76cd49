"""A model's rotary frequencies. No `state_dict` has them, yet a cast such as `model.to(torch.bfloat16)` rounds them."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from infer_engines.weights.modules import WRAPPER_NAMES, unwrap
from infer_engines.weights.text_only import text_name

Frequencies = dict[str, list[float]]  # by the name of the buffer

_SUFFIX = "inv_freq"


def frequencies_of(model: nn.Module) -> Frequencies:
    return {name: values for path, layer in _rotary_layers(model) for name, values in _of_layer(layer, path)}


def configured_frequencies(skeleton: nn.Module) -> Frequencies:
    """Those that the config gives, which is where every other library takes them from."""
    found: Frequencies = {}
    layers: Iterator[tuple[str, Any]] = _rotary_layers(skeleton)
    for path, layer in layers:
        with torch.device("cpu"), contextlib.suppress(AttributeError, TypeError):  # it is not built from a config
            found.update(_of_layer(type(layer)(config=layer.config), path))
    return found


def differing(trainers: Frequencies, engines: Frequencies) -> Frequencies:
    """Those of the trainer's, by the engine's names. Devices compute them a few units in the last place apart."""

    def is_close(ours: list[float], theirs: list[float]) -> bool:
        return all(math.isclose(first, second, rel_tol=1e-5) for first, second in zip(ours, theirs, strict=True))

    own_names = {text_name(name): name for name in engines} | {name: name for name in engines}
    known = {own_names[name]: values for name, values in trainers.items() if name in own_names}
    return {name: values for name, values in known.items() if not is_close(values, engines[name])}


def set_frequencies_(model: nn.Module, frequencies: Frequencies) -> None:
    for name, values in frequencies.items():
        path, _, leaf = name.rpartition(".")
        layer = model.get_submodule(path)
        layer._buffers[leaf] = torch.tensor(values, dtype=torch.float32, device=getattr(layer, leaf).device)


def _rotary_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for path, layer in unwrap(model).named_modules():
        if any(name.endswith(_SUFFIX) for name in layer._non_persistent_buffers_set):
            yield ".".join(part for part in path.split(".") if part not in WRAPPER_NAMES), layer


def _of_layer(layer: nn.Module, path: str) -> Iterator[tuple[str, list[float]]]:
    # These two kinds overwrite `inv_freq` as they run, and keep what a short sequence gets in `original_inv_freq`.
    varies = any(kind in str(getattr(layer, "rope_type", "")) for kind in ("dynamic", "longrope"))
    for name in sorted(layer._non_persistent_buffers_set):
        original = name.removesuffix(_SUFFIX).removesuffix("original_") + f"original_{_SUFFIX}"
        buffer = getattr(layer, original if varies else name, None)
        if name.endswith(_SUFFIX) and buffer is not None and not buffer.is_meta:
            yield f"{path}.{name}", buffer.flatten().tolist()
