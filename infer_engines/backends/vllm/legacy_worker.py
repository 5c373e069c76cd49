"""What runs inside the workers of vLLM 0.7.3 alone. Each function takes the worker first."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from infer_engines.backends.vllm.worker import model_of

_saved: WeakKeyDictionary[nn.Module, list[tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def save_constants(worker: Any) -> None:
    """Sleep level 2 discards all that the model allocated, also what no update brings back, such as rotary tables."""
    model = model_of(worker)
    owners = [*model.modules(), *(layer.impl for layer in model.modules() if hasattr(layer, "impl"))]
    values = [value for owner in owners for value in vars(owner).values()]
    values += [slots for value in values if isinstance(value, tuple) for slots in value]  # LoRA's
    attributes = [value for value in values if isinstance(value, Tensor)]
    _saved[model] = [(tensor, tensor.to("cpu", copy=True)) for tensor in {*model.buffers(), *attributes}]


def restore_constants(worker: Any) -> None:
    for tensor, saved in _saved.pop(model_of(worker), ()):
        tensor.data.copy_(saved)


def keep_last_lora_slot_empty(worker: Any) -> None:
    """A token with no adapter has the slot -1, which the CPU's operators take for the last one."""
    manager = worker.model_runner.lora_manager._adapter_manager
    manager.lora_config.max_loras -= 1  # the scheduler's too
    manager._active_adapters.capacity -= 1


def has_packed_experts(worker: Any) -> bool:
    return any(hasattr(layer, "ipex_fusion") for layer in model_of(worker).modules())
