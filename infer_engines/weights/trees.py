"""Further module trees for one model, so that the engine can set its own mode, config, attention and tensors."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PretrainedConfig

from infer_engines.weights.modules import base_layer, main_dtype, slots, unwrap
from infer_engines.weights.peft_layers import layer_replication
from infer_engines.weights.sharding import is_sharded
from infer_engines.weights.training_settings import reset_training_settings_

# They would run the trainer's tree. `forwards.py` checks that leaving a `forward` out changes nothing.
_BOUND_TO_ORIGINAL = {
    *("forward", "_original_forward", "_old_forward", "_compiled_call_impl", "_compiled_call"),
    "generate",  # that of `attach` would also send the engine's own call back to it
}
_ROPE_STATE = ("max_seq_len_cached", "original_inv_freq")


def mirror(model: nn.Module, see_through: Callable[[nn.Module], nn.Module] = unwrap) -> Any:
    """A copy of `model` in eval mode that shares its parameters and stored buffers, and runs its forward hooks."""
    configs: dict[int, Any] = {}  # deepcopy's memo: the modules that shared a config still do
    # PEFT gives each repeated layer a config of its own, which the engine's settings would not reach.
    shared = getattr(model, "config", None) if layer_replication(model) else None

    def copy_module(wrapped: nn.Module) -> nn.Module:
        original = see_through(wrapped)
        state = vars(original)
        twin = object.__new__(type(original))
        own = vars(twin)
        for name, value in state.items():
            if isinstance(value, dict | set):
                own[name] = value.copy()
            elif isinstance(value, PretrainedConfig | GenerationConfig):
                own[name] = copy.deepcopy(shared if type(value) is type(shared) else value, configs)
            elif name not in _BOUND_TO_ORIGINAL:
                own[name] = value
        twin.training = repacks_in_eval_mode(original)
        if isinstance(twin, nn.Linear) and home_of(state.get("forward")).startswith("trl."):  # its float32 head
            twin.register_forward_pre_hook(_cast_to_weight)
        for name in original._non_persistent_buffers_set:
            if (buffer := original._buffers.get(name)) is not None:
                twin._buffers[name] = buffer.clone()  # some rotary embeddings write to theirs
        for name, child in original._modules.items():
            twin._modules[name] = None if child is None else copy_module(child)
        return twin

    mirrored = copy_module(model)
    reset_training_settings_(configs.values())
    return mirrored


def with_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> Any:
    """The base model's tree over other tensors, tied as before."""
    twin = mirror(model, base_layer)
    converted: dict[Tensor, Tensor] = {}
    with torch.no_grad():
        for name, tensor, *_ in list(slots(twin)):
            converted[tensor] = install_(twin, name, converted[tensor] if tensor in converted else convert(tensor))
    return twin


def repacks_in_eval_mode(module: nn.Module) -> bool:
    """On some CPUs a 4-bit layer of bitsandbytes then rewrites its weight in place. It has no dropout to turn off."""
    return "quant_state" in vars(module)


def install_(model: nn.Module, name: str, tensor: Tensor) -> Tensor:
    path, _, leaf = name.rpartition(".")
    owner = model.get_submodule(path)
    if leaf in owner._parameters and not isinstance(tensor, nn.Parameter):
        tensor = nn.Parameter(tensor, requires_grad=False)
    setattr(owner, leaf, tensor)
    return tensor


def home_of(function: object) -> str:
    """The module in which it was written, which `functools.wraps` hides from `__module__`."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def _cast_to_weight(layer: Any, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0].to(layer.weight.dtype)


def skeleton_of(module: nn.Module, dtype: torch.dtype) -> Any:
    """A plain model like a trainer's, with its tensors on the meta device, ready to be filled."""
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
    rope_states: dict[str, dict[str, Any]] = {}  # what a rotary embedding needs to go back to its first frequencies

    @contextlib.contextmanager
    def note_derived_buffers(path: str, wrapped: nn.Module, plain: nn.Module) -> Iterator[None]:
        derived[path.removesuffix(".")] = {name: plain._buffers.get(name) for name in plain._non_persistent_buffers_set}
        rope_states[path.removesuffix(".")] = {name: v for name, v in vars(plain).items() if name.endswith(_ROPE_STATE)}
        yield

    dtypes = {slot.name: slot.tensor.dtype for slot in slots(live, trained_copies=False, visit=note_derived_buffers)}
    usual = main_dtype(live)
    for name, tensor, *_ in slots(model):
        if tensor.is_floating_point():
            live_dtype = dtypes.get(name, usual)
            tensor.data = tensor.to(live_dtype if live_dtype.is_floating_point else usual)
    for path, layer in model.named_modules():
        layer._buffers.update(derived.get(path, {}))
        vars(layer).update(rope_states.get(path, {}))
    return model
