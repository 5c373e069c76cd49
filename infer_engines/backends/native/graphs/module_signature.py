"""What decides a module's result besides the values in its tensors. A fusion or a graph holds while these stay."""

from types import BuiltinFunctionType, FunctionType
from typing import Any

from torch import Tensor
from torch.nn.modules import module as all_modules
from transformers import PretrainedConfig

from infer_engines.engine.forward_watch import ForwardWatch


def signature_of(module: Any) -> tuple[object, ...]:
    """Its code, and settings such as a LoRA's scale and whether it is on. Not those of its children."""
    found: list[object] = [type(module), type(module).forward]
    for name, value in vars(module).items():
        if _is_setting(value):
            found.append((name, repr(value)))
        elif isinstance(value, PretrainedConfig):
            found.append((name, repr(vars(value))))
        elif isinstance(value, Tensor):
            found.append((name, value.data_ptr()))
        elif isinstance(value, FunctionType | BuiltinFunctionType) and name != "forward":
            found.append((name, value))
    return tuple(found)


def hooks_of(module: Any) -> list[Any]:
    """Without an engine's `ForwardWatch`, which does nothing in an engine's own passes."""
    for_all = all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks  # noqa: SLF001
    groups = (*for_all, module._forward_pre_hooks, module._forward_hooks)
    return [hook for hooks in groups for hook in [*hooks.values()] if not isinstance(hook, ForwardWatch)]


def _is_setting(value: object) -> bool:
    if isinstance(value, dict | list | tuple | set):
        return all(map(_is_setting, value.values() if isinstance(value, dict) else value))
    return value is None or isinstance(value, int | float | str)
