"""What vLLM keeps or changes for a whole process, which several engines and a trainer may share."""

import contextlib
import gc
import logging
import os
import random
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from infer_engines import devices
from infer_engines.patching import patches
from infer_engines.weights.sharding import has_other_ranks, in_process_group

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")
# The releases that turn expandable segments off around their pool on CUDA, by the variable that turned them on.
_SUSPENDS_EXPANDABLE_SEGMENTS = {"PYTORCH_CUDA_ALLOC_CONF": ">=0.20.1", "PYTORCH_ALLOC_CONF": ">=0.33"}
_DURING_THE_START = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_RELOAD_MODE": "layerwise",  # a direct reload fails, or zeroes tensors, unless it is sent the whole model
}
_OVERWRITTEN = (
    "LD_PRELOAD",
    "LOCAL_WORLD_SIZE",
    "OMP_NUM_THREADS",
    "PYTORCH_NPU_ALLOC_CONF",
    "VLLM_OMP_NUM_THREADS_SET_BY_VLLM",
    "VLLM_PLUGINS",
    *_DURING_THE_START,
)


def silence() -> None:
    """No usage reports, and only warnings."""
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    for name in ("vllm.engine.arg_utils", "vllm.renderers.base"):
        logging.getLogger(name).addFilter(_applies_here)


def _applies_here(record: logging.LogRecord) -> bool:
    """We put the caller's generators back, and give every request its stop ids."""
    return not str(record.msg).startswith(("The global random seed is set", "Using None for EOS token id"))


def can_sleep(platform: Any) -> bool:
    """vLLM's memory pool does not work with expandable segments."""
    is_available = getattr(platform, "is_sleep_mode_available", platform.is_cuda)
    version = patches.patch.installed_version("vllm") or ""
    suspended = {
        name for name, since in _SUSPENDS_EXPANDABLE_SEGMENTS.items() if patches.patch.in_range(version, since)
    }
    return bool(is_available()) and expandable_segments() <= (suspended if platform.is_cuda() else set())


def expandable_segments() -> set[str]:
    """The variables that turn them on."""
    return {name for name in _ALLOCATOR_SETTINGS if "expandable_segments:True" in os.environ.get(name, "")}


class _Groups:
    """vLLM's process groups are global, so they last until its last engine in this process has closed."""

    def __init__(self) -> None:
        self.users = 0
        self._made_the_default = False

    def acquire(self) -> None:
        if not self.users:
            self._made_the_default = not in_process_group()
        self.users += 1

    def release(self) -> None:
        from vllm.distributed import parallel_state

        self.users -= 1
        if self.users:
            return
        if in_process_group():  # or the trainer has already destroyed every group
            parallel_state.destroy_model_parallel()
            if parallel_state._WORLD is not None:  # noqa: SLF001
                parallel_state._WORLD.destroy()  # noqa: SLF001
            if self._made_the_default and not has_other_ranks():  # a trainer may have adopted one with other ranks
                distributed.destroy_process_group()
        parallel_state._WORLD = None  # noqa: SLF001


groups = _Groups()  # changed only under `lock`

# The current config and a forward pass's context are global too, so the engines in this process run one at a time.
lock = threading.RLock()


def unshare_rotary() -> None:
    """Models of one shape would get one rotary module, whose table a reload of either takes away for a while."""
    from vllm.model_executor.layers import rotary_embedding

    rotary_embedding._ROPE_DICT.clear()  # noqa: SLF001


def is_under_torchrun() -> bool:
    return has_other_ranks() or (int(os.environ.get("WORLD_SIZE", "1")) > 1 and "RANK" in os.environ)


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def has_engine() -> bool:
    return groups.users > 0


@contextlib.contextmanager
def preserving_state(device: torch.device, model: nn.Module) -> Iterator[None]:
    """As it starts, vLLM takes the process for its own. This gives the caller its state back."""
    with contextlib.ExitStack() as restore:
        for name in _OVERWRITTEN:
            restore.callback(set_variable, name, os.environ.get(name))
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        restore.callback(setattr, torch, "set_num_threads", torch.set_num_threads)
        if not gc.get_freeze_count():
            restore.callback(gc.unfreeze)
        _keep_matmul_precision(restore)
        # For a model that vLLM has no code of its own for, it rewrites transformers' class.
        for kind in {type(module) for module in model.modules()}:
            restore.callback(_reset_class, kind, kind.__bases__, dict(vars(kind)))
        restore.enter_context(devices.generators_kept(device))
        restore.enter_context(devices.activate(device))
        restore.enter_context(devices.on_stream(device, devices.current_stream(device)))

        os.environ.update(_DURING_THE_START)
        if "VLLM_PLUGINS" in os.environ:  # ours is how patches reach the workers
            os.environ["VLLM_PLUGINS"] += ",swiftlite"
        _forget_cached_variables()
        yield


def _forget_cached_variables() -> None:
    """Once any engine has started in this process, vLLM keeps the values that they had then."""
    from vllm import envs

    if hasattr(envs, "disable_envs_cache"):
        envs.disable_envs_cache()


def set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _keep_matmul_precision(restore: contextlib.ExitStack) -> None:
    """torch has two sets of switches, and refuses to read the older once the newer disagrees with it."""
    if hasattr(torch.backends, "fp32_precision"):
        for matmul in (torch.backends.cuda.matmul, getattr(torch.backends.mkldnn, "matmul")):  # noqa: B009
            restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    with contextlib.suppress(RuntimeError):
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())


def _reset_class(kind: type, bases: tuple[type, ...], attributes: dict[str, object]) -> None:
    if kind.__bases__ == bases:
        return
    kind.__bases__ = bases
    # Once a `__new__` has been deleted, CPython cannot build the class with arguments. vLLM's builds it as usual.
    for name in vars(kind).keys() - attributes.keys() - {"__new__"}:
        delattr(kind, name)
    for name, value in attributes.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)
