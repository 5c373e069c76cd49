"""What runs inside vLLM's workers, which may be other processes. Each function takes the worker first."""

import contextlib
import logging
import signal
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from infer_engines.errors import EngineError
from infer_engines.lora import Lora, Weight
from infer_engines.weights.fingerprints import fingerprint

Shapes = Mapping[str, tuple[int, ...]]


@dataclass
class _Failed:
    description: str


@dataclass
class _Update:
    undo: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    loaded: set[str] | None = field(default_factory=set)  # None if the model does not say
    error: Exception | None = None


_updates: WeakKeyDictionary[nn.Module, _Update] = WeakKeyDictionary()


def guarded(worker: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """After an exception vLLM leaves the other workers' replies unread, and takes them for those to the next call."""
    from vllm.config import set_current_vllm_config

    try:
        with set_current_vllm_config(worker.vllm_config), torch.no_grad():
            return function(worker, *arguments)
    except Exception as error:
        return _Failed("".join(traceback.format_exception(error, limit=-3)).strip())


def results(replies: list[Any]) -> list[Any]:
    for rank, reply in enumerate(replies):
        if isinstance(reply, _Failed):
            raise EngineError(f"vLLM's worker {rank} failed: {reply.description}")
    return replies


def ignore_ctrl_c(worker: Any) -> None:
    """A terminal sends it to the workers too. They end with their parent anyway."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def begin_update(worker: Any) -> None:
    """Until `end_update`, tensors have the names of the plain model, and those that get loaded are noted."""
    model = worker.get_model()
    update = _updates[model] = _Update()
    update.undo.enter_context(without_lora(model))
    update.undo.enter_context(_without_warnings_of_unsent_layers())
    load_weights = model.load_weights

    def noting(*arguments: Any, **options: Any) -> Any:
        try:
            names = load_weights(*arguments, **options)
        except Exception as error:  # kept for the bucket's end, or a broadcast would wait for this worker forever
            update.error = update.error or error
            return set()
        update.loaded = None if names is None or update.loaded is None else update.loaded | set(names)
        return names

    vars(model)["load_weights"] = noting
    update.undo.callback(vars(model).pop, "load_weights")


def end_update(worker: Any) -> list[str]:
    """The parameters that were not loaded."""
    model = worker.get_model()
    update = _updates.pop(model)
    with update.undo:
        parameters = dict(model.named_parameters(remove_duplicate=False))
    _call_if_there(worker.model_runner, "reset_lora_state")  # sleep may have wiped it
    if update.loaded is None:
        return []
    written = {id(parameters[name]) for name in update.loaded if name in parameters}
    return [name for name, parameter in parameters.items() if id(parameter) not in written]


def start_reload(worker: Any) -> None:
    """Each layer goes back to the layout of a checkpoint, and is repacked into its old memory once it is whole."""
    from vllm.model_executor.model_loader import reload

    with _building_on_device(worker):
        getattr(reload, "start_reload", reload.initialize_layerwise_reload)(worker.get_model())


def load_bucket(worker: Any, bucket: dict[str, Tensor]) -> None:
    with _building_on_device(worker):
        worker.get_model().load_weights(bucket.items())
    _raise_kept_error(worker)


def receive_bucket(worker: Any, description: dict[str, Any]) -> None:
    worker.update_weights(description)
    _raise_kept_error(worker)


def finish_reload(worker: Any) -> None:
    from vllm.model_executor.model_loader import reload

    with _building_on_device(worker):
        if hasattr(reload, "finish_reload"):
            reload.finish_reload(worker.get_model(), worker.vllm_config.model_config, worker.device)
        else:
            reload.finalize_layerwise_reload(worker.get_model(), worker.vllm_config.model_config)
    # What newer releases derive from the weights, and refresh after a reload of their own.
    _call_if_there(worker.model_runner, "on_target_weights_replaced")
    _call_if_there(worker, "_refresh_after_weight_update")


def call(worker: Any, method: str, *arguments: Any) -> None:
    getattr(worker, method)(*arguments)


def own_gpu(worker: Any) -> str:
    return gpu_id(worker.device.index)


def gpu_id(index: int) -> str:
    """The same in every process, whatever devices it sees."""
    return str(torch.cuda.get_device_properties(index).uuid)


def adaptable_layers(worker: Any, layers: list[str]) -> set[str]:
    """Those among a trainer's. vLLM loads LoRA for any other layer too, and never applies it."""
    model = worker.get_model()
    wrapped = {part for name, _ in _lora_layers(model) for part in parts_of(model, name)}
    prefixes = getattr(getattr(model, "hf_to_vllm_mapper", None), "orig_to_new_prefix", {})

    def renamed(layer: str) -> str:  # as vLLM renames an adapter's tensors, for a vision-language model
        for old, new in prefixes.items():
            layer = new + layer.removeprefix(old) if new is not None and layer.startswith(old) else layer
        return layer

    return {layer for layer in layers if renamed(layer) in wrapped}


def forget_lora_slots(worker: Any) -> None:
    """For a batch just like the last, older releases would use the slots that its adapters had then."""
    worker.model_runner.lora_manager._adapter_manager._last_mapping = None  # noqa: SLF001


def unwrap_head(worker: Any) -> None:
    """Its LoRA wrapper, which our adapters never use, mistakes the rows of a prompt's logprobs for requests."""
    model = worker.get_model()
    for name, layer in _lora_layers(model):
        if name.endswith("logits_processor"):
            model.set_submodule(name, layer.base_layer)


def parts_of(model: Any, layer: str) -> list[str]:
    """The layers of a checkpoint that this one fuses, in the order of its rows."""
    parent, dot, name = layer.rpartition(".")
    mappings = (getattr(module, "packed_modules_mapping", {}) for module in (model, *model.children()))
    return [parent + dot + part for part in next(filter(None, mappings), {}).get(name, [name])]


@contextlib.contextmanager
def without_lora(model: nn.Module) -> Iterator[None]:
    layers = _lora_layers(model)
    for name, layer in layers:
        model.set_submodule(name, layer.base_layer)
    try:
        yield
    finally:
        for name, layer in layers:
            model.set_submodule(name, layer)


@contextlib.contextmanager
def _without_warnings_of_unsent_layers() -> Iterator[None]:
    """vLLM warns at each update of every layer that only has buffers. `end_update` reports what really is missing."""

    def is_other(record: logging.LogRecord) -> bool:
        return "Failed to load weights" not in str(record.msg)

    logger = logging.getLogger("vllm.model_executor.model_loader.reload.layerwise")
    logger.addFilter(is_other)
    try:
        yield
    finally:
        logger.removeFilter(is_other)


def _building_on_device(worker: Any) -> torch.device:
    """A reload makes its new tensors on torch's default device."""
    return torch.device(worker.device)


def _raise_kept_error(worker: Any) -> None:
    if error := _updates[worker.get_model()].error:
        raise error


def _call_if_there(owner: Any, method: str) -> None:
    if hasattr(owner, method):
        getattr(owner, method)()


def _lora_layers(model: nn.Module) -> list[tuple[str, Any]]:
    return [
        (name, layer) for name, layer in model.named_modules(remove_duplicate=False) if "base_layer" in layer._modules
    ]


def readable(worker: Any, shapes: Shapes) -> set[str]:
    return set(_views(worker, shapes))


def read(worker: Any, shapes: Shapes, names: Iterable[str]) -> dict[str, Tensor]:
    views = _views(worker, shapes)
    return {name: views[name].to("cpu", copy=True) for name in names}


def fingerprints(
    worker: Any, shapes: Shapes, dtypes: Mapping[str, torch.dtype], loras: Mapping[str, tuple[Lora, ...]]
) -> dict[str, int]:
    views = _views(worker, shapes)
    return {name: fingerprint(Weight(name, views[name], loras.get(name, ())), dtype) for name, dtype in dtypes.items()}


def _views(worker: Any, shapes: Shapes) -> dict[str, Tensor]:
    """Finds a trainer's tensors inside vLLM's fused ones, but for those that are repacked or split between workers."""
    model = worker.get_model()
    views: dict[str, Tensor] = {}
    with without_lora(model):
        for name, tensor in model.named_parameters(remove_duplicate=False):
            path, _, leaf = name.rpartition(".")
            kinds = {kind.__name__ for kind in type(model.get_submodule(path)).__mro__}
            parts = [f"{part}.{leaf}" for part in parts_of(model, path)]
            # Loading may reorder the heads of a layer that a checkpoint has fused already.
            if not shapes.keys() >= set(parts) or (len(parts) == 1 and "QKVParallelLinear" in kinds):
                continue
            rows = [shapes[part][0] for part in parts]
            if "VocabParallelEmbedding" in kinds:
                tensor = tensor[: sum(rows)]  # it is padded
            if tensor.shape == (sum(rows), *shapes[parts[0]][1:]):
                views.update(zip(parts, tensor.detach().split(rows), strict=True))
    return views
