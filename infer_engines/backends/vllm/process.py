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
from infer_engines.weights.sharding import has_other_ranks, in_process_group

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")
_IN_PROCESS_CORE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_OVERWRITTEN = (
    "LD_PRELOAD",
    "LOCAL_WORLD_SIZE",
    "OMP_NUM_THREADS",
    "VLLM_OMP_NUM_THREADS_SET_BY_VLLM",
    "VLLM_PLUGINS",
    *_IN_PROCESS_CORE,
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
    return bool(is_available()) and not has_expandable_segments()


def has_expandable_segments() -> bool:
    return any("expandable_segments:True" in os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS)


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


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def has_engine() -> bool:
    return groups.users > 0


@contextlib.contextmanager
def preserving_state(device: torch.device, model: nn.Module) -> Iterator[None]:
    """As it starts, vLLM takes the process for its own. This gives the caller its state back."""
    with contextlib.ExitStack() as restore:
        for name in _OVERWRITTEN:
            restore.callback(_set_variable, name, os.environ.get(name))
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

        os.environ.update(_IN_PROCESS_CORE)
        if "VLLM_PLUGINS" in os.environ:  # ours is how patches reach the workers
            os.environ["VLLM_PLUGINS"] += ",swiftlite"
        yield


def _set_variable(name: str, value: str | None) -> None:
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
    for name in vars(kind).keys() - attributes.keys():
        delattr(kind, name)
    for name, value in attributes.items():
        if vars(kind).get(name) is not value:
            setattr(kind, name, value)
