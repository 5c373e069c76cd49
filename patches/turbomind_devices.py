"""TurboMind 0.7.0.post2 to 0.8: a choice of devices, and weights from memory.

model = TurboMind.from_pretrained(path, tokenizer, engine_config=config, devices=[2, 3], reloadable=True)
model.load_weights(state_dict)
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .patch import Function, Patch, around, in_range, installed_version

_MODEL = "lmdeploy.turbomind.turbomind:TurboMind"
_TAKE_A_DEVICE = ("create_shared_weights", "get_params", "process_weight", "create_engine", "create_model_instance")


class DevicesError(ValueError):
    """The native code would crash on these devices."""


class _Placed:
    """The native model. Upstream's Python passes it 0, 1, ... where it expects the numbers of devices."""

    def __init__(self, native: Any, model: Any) -> None:
        self._native = native
        self._devices = model._chosen_devices or range(model.gpu_count)
        self._is_reloadable = model._is_reloadable
        _check_devices(self._devices, model.gpu_count, has_nccl_params=hasattr(native, "create_nccl_params"))

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._native, name)
        if name == "process_weight" and self._is_reloadable:
            # It fuses the gate and up projections, and frees the tensors that they were loaded into. Without it a dense
            # 16-bit model runs them apart.
            return lambda *_: None
        if name == "create_nccl_params":  # gone in 0.7.2
            return lambda node_id: method(node_id, self._devices[0])
        if name in _TAKE_A_DEVICE:
            return lambda index, *arguments: method(self._devices[index], *arguments)
        return method


def _check_devices(devices: Sequence[int], count: int, *, has_nccl_params: bool) -> None:
    devices, first = list(devices), devices[0]
    if len(set(devices)) != len(devices) or len(devices) != count:
        raise DevicesError(f"the engine needs {count} different devices, not devices={devices}")
    if has_nccl_params and (first % count or devices != list(range(first, first + count))):
        raise DevicesError(f"before 0.7.2, TurboMind's devices must count up from a multiple of tp, unlike {devices}")
    if in_range(installed_version("lmdeploy") or "", ">=0.8") and devices != list(range(count)):
        raise DevicesError(
            f"TurboMind 0.8 stores weights by rank and finds them by device, so it cannot take devices={devices}: "
            "choose them with CUDA_VISIBLE_DEVICES"
        )


@around
def _taking_options(
    construct: Function, self: Any, *args: Any, devices: Any = None, reloadable: bool | None = None, **kwargs: Any
) -> None:
    import torch

    # The other way to say both, for a model that LMDeploy's `pipeline` makes.
    devices = devices or getattr(kwargs.get("engine_config"), "devices", None)
    if reloadable is None:
        reloadable = getattr(self, "reloadable_by_default", False)
    self._chosen_devices, self._is_reloadable, self._converter = devices and list(devices), reloadable, None
    with torch.cuda.device(devices[0] if devices else None):  # the converter works on the current one
        construct(self, *args, **kwargs)


@around
def _given_placed(method: Function, self: Any, native: Any, *args: Any) -> Any:
    return method(self, native if isinstance(native, _Placed) else _Placed(native, self), *args)


@around
def _returning_placed(build: Function, self: Any, **arguments: Any) -> _Placed:
    native = build(self, **arguments)
    if self._is_reloadable:
        self._converter = _converter_for(self, **arguments)
    return _Placed(native, self)


def _converter_for(model: Any, model_path: str, engine_config: Any, model_source: Any = None) -> Any:
    from lmdeploy.turbomind.deploy.converter import get_tm_model

    config = model.config.model_config
    has_experts = any(config.expert_num) if isinstance(config.expert_num, list) else config.expert_num
    if model_source is None or has_experts or config.weight_type not in ("float16", "bfloat16"):
        raise ValueError("reloadable=True is for a transformers checkpoint of a dense model that is not quantised")
    return get_tm_model(model_path, model.model_name, model.chat_template_name, engine_config)


class _MemoryLoader:
    """As upstream's loaders of files: the tensors of each decoder layer, and the rest under -1."""

    def __init__(self, tensors: Mapping[str, Any], pattern: str) -> None:
        self._groups: dict[int, dict[str, Any]] = {}
        for name, tensor in tensors.items():
            layer = re.search(pattern, name)
            self._groups.setdefault(int(layer[1]) if layer else -1, {})[name] = tensor

    def items(self) -> Iterator[tuple[int, dict[str, Any]]]:
        return iter(self._groups.items())


@around
def _also_from_memory(create_loader: Function, source: Any, pattern: str) -> Any:
    return (_MemoryLoader if isinstance(source, Mapping) else create_loader)(source, pattern)


def _load_weights(self: Any, state_dict: Mapping[str, Any], *, finished: bool = True) -> None:
    """Call it while no request runs. With `finished=False`, whole decoder layers may come in several calls."""
    import torch

    if (converter := self._converter) is None:
        raise RuntimeError("load_weights needs a TurboMind that was made with reloadable=True")
    if not converter.tm_params:  # the converter strikes each one off as it writes it
        self._get_model_params(self.model_comm, converter.tm_params)
    converter.input_model.model_path = state_dict
    try:
        with torch.no_grad(), torch.cuda.device(self._chosen_devices[0] if self._chosen_devices else 0):
            for layer, reader in converter.input_model.readers():
                converter.model(layer, reader)
            torch.cuda.synchronize()
        if finished and converter.tm_params:
            raise RuntimeError(f"the update left out {', '.join(sorted(converter.tm_params)[:8])}")
    except BaseException:
        self.abandon_update()
        raise
    finally:
        converter.input_model.model_path = None


def _abandon_update(self: Any) -> None:
    """The next `load_weights` starts a new update, whatever became of the last."""
    if self._converter is not None:
        self._converter.tm_params.clear()


PATCH = Patch(
    name="turbomind-devices-and-reload",
    package="lmdeploy",
    versions=">=0.7.0.post2,<0.9",
    reason="TurboMind always takes the first devices, and loads weights only once, from files",
    wraps={
        f"{_MODEL}.__init__": _taking_options,
        f"{_MODEL}._create_weight": _given_placed,
        f"{_MODEL}._get_model_params": _given_placed,
        f"{_MODEL}._from_hf": _returning_placed,
        f"{_MODEL}._from_workspace": _returning_placed,
        "lmdeploy.turbomind.deploy.source_model.llama:create_loader": _also_from_memory,
    },
    adds={f"{_MODEL}.load_weights": _load_weights, f"{_MODEL}.abandon_update": _abandon_update},
    needs=("lmdeploy.turbomind.deploy.converter:get_tm_model",),
)
