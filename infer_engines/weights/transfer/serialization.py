"""Adapters as they travel: safetensors and JSON, and never a pickle."""

import contextlib
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from infer_engines.errors import WeightSyncError
from infer_engines.lora import AdapterWeights, Lora

MAX_BUCKET_BYTES = 1 << 30
MAX_HEADER_BYTES = 16 << 20  # for the names and shapes of a bucket's tensors

_METADATA_KEY = "swiftlite"
_LORA_PARTS = ("down", "up", "magnitude")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: object) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(str(name)), torch.dtype):
        raise WeightSyncError(f"there is no dtype {name!r}")
    return dtype


def pack_adapter(adapter: AdapterWeights) -> bytes:
    tensors = dict(adapter.replaced)
    for name, loras in adapter.loras.items():
        for index, lora in enumerate(loras):
            parts = {f"{name}/{index}/{part}": getattr(lora, part) for part in _LORA_PARTS}
            tensors |= {key: tensor for key, tensor in parts.items() if tensor is not None}
    notes = {name: [[lora.scale, lora.transposed] for lora in loras] for name, loras in adapter.loras.items()}
    return _pack({key: tensor.contiguous() for key, tensor in tensors.items()}, {"loras": notes})


def unpack_adapter(data: bytes) -> AdapterWeights:
    def lora(key: str, scale: float, transposed: bool) -> Lora:
        down, up = tensors.pop(f"{key}/down"), tensors.pop(f"{key}/up")
        magnitude = tensors.pop(f"{key}/magnitude", None)
        fits = down.shape[-2] == up.shape[-1] and (magnitude is None or magnitude.shape == (up.shape[-2],))
        if not (fits and math.isfinite(scale)):
            raise ValueError(f"the parts of {key} do not fit together")
        return Lora(down, up, magnitude, float(scale), bool(transposed))

    with _unpacking():
        tensors, notes = _unpack(data)
        loras = {
            name: tuple(lora(f"{name}/{index}", *note) for index, note in enumerate(layers))
            for name, layers in notes["loras"].items()
        }
        return AdapterWeights(loras, replaced=tensors)


def _pack(tensors: dict[str, Tensor], notes: Mapping[str, Any]) -> bytes:
    return safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(notes)})


def _unpack(data: bytes) -> tuple[dict[str, Tensor], Any]:
    tensors = safetensors.torch.load(data)  # which checks the header, but does not give its metadata
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return tensors, json.loads((header.get("__metadata__") or {}).get(_METADATA_KEY, "{}"))


@contextlib.contextmanager
def _unpacking() -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise WeightSyncError(f"the adapter is not the safetensors file expected: {error}") from None
