"""A plain model like a trainer's, with its tensors on the meta device, ready to be filled."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines.weights.modules import main_dtype, slots, unwrap
from infer_engines.weights.sharding import is_sharded
from infer_engines.weights.trees import with_tensors


def skeleton_of(module: nn.Module, dtype: torch.dtype) -> Any:
    model: Any = unwrap(module)
    if is_sharded(module) or getattr(model, "is_quantized", False):
        model = _from_config(model)
    recast = main_dtype(model) != dtype  # if not, layers that the model keeps in float32 stay so

    def hollow(tensor: Tensor) -> Tensor:
        return torch.empty(
            tensor.shape, dtype=dtype if recast and tensor.is_floating_point() else tensor.dtype, device="meta"
        )

    return with_tensors(model, hollow)


def _from_config(live: Any) -> Any:
    """A mirror would bring along the hooks and layer classes that sharding and quantising put in."""
    kind = next(kind for kind in type(live).__mro__ if not kind.__module__.startswith("torch.distributed"))
    config = copy.deepcopy(live.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = kind(config)
    model.generation_config = copy.deepcopy(live.generation_config)
    derived: dict[str, dict[str, Any]] = {}

    @contextlib.contextmanager
    def note_derived_buffers(path: str, wrapped: nn.Module, plain: nn.Module) -> Iterator[None]:
        derived[path.removesuffix(".")] = {name: plain._buffers.get(name) for name in plain._non_persistent_buffers_set}
        yield

    dtypes = {slot.name: slot.tensor.dtype for slot in slots(live, trained_copies=False, visit=note_derived_buffers)}
    usual = main_dtype(live)
    for name, tensor, *_ in slots(model):
        if tensor.is_floating_point():
            live_dtype = dtypes.get(name, usual)
            tensor.data = tensor.to(live_dtype if live_dtype.is_floating_point else usual)
    for path, layer in model.named_modules():
        layer._buffers.update(derived.get(path, {}))
    return model
