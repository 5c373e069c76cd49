"""vLLM takes the process that it runs in for its own. Here it shares one with a trainer."""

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
from torch import distributed

from infer_engines import devices
from infer_engines.weights.sharding import has_other_ranks, in_process_group

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
_IN_PROCESS_CORE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_OVERWRITTEN = ("LOCAL_WORLD_SIZE", "LD_PRELOAD", "VLLM_PLUGINS", *_IN_PROCESS_CORE)
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_NPU_ALLOC_CONF")


def quieten() -> None:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    for name in ("vllm.engine.arg_utils", "vllm.renderers.base"):
        logging.getLogger(name).addFilter(_is_true_here)


def _is_true_here(record: logging.LogRecord) -> bool:
    """We put the caller's generators back, and give every request its stop ids."""
    return not str(record.msg).startswith(("The global random seed is set", "Using None for EOS token id"))


def can_sleep(platform: Any) -> bool:
    """vLLM's memory pool does not work with expandable segments."""
    is_available = getattr(platform, "is_sleep_mode_available", platform.is_cuda)
    return bool(is_available()) and not has_expandable_segments()


def has_expandable_segments() -> bool:
    return any("expandable_segments:True" in os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS)


@contextlib.contextmanager
def caller_left_alone(device: torch.device) -> Iterator[None]:
    """Starting up seeds every generator, changes the current device, and on a CPU disables `set_num_threads`."""
    variables = {name: os.environ.get(name) for name in _OVERWRITTEN}
    python_state, numpy_state, set_num_threads = random.getstate(), np.random.get_state(), torch.set_num_threads
    os.environ.update(_IN_PROCESS_CORE)
    if "VLLM_PLUGINS" in os.environ:  # ours is how patches reach the workers
        os.environ["VLLM_PLUGINS"] += ",swiftlite"
    try:
        with devices.generators_kept(device), devices.activate(device):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_num_threads = set_num_threads
        for name, value in variables.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


class _Groups:
    """vLLM's process groups are global, so they last until its last engine in this process has closed."""

    def __init__(self) -> None:
        self.users = 0
        self._made_the_default = False
        self._lock = threading.Lock()

    def acquire(self) -> None:
        with self._lock:
            if not self.users:
                self._made_the_default = not in_process_group()
            self.users += 1

    def release(self) -> None:
        from vllm.distributed import parallel_state

        with self._lock:
            self.users -= 1
            if self.users:
                return
            if in_process_group():  # or the trainer has already destroyed every group
                parallel_state.destroy_model_parallel()
                if parallel_state._WORLD is not None:
                    parallel_state._WORLD.destroy()
                if self._made_the_default and not has_other_ranks():  # a trainer may have adopted one with other ranks
                    distributed.destroy_process_group()
            parallel_state._WORLD = None
        gc.unfreeze()


groups = _Groups()

# The current config and a forward pass's context are global too, so engines in this process take turns.
turn = threading.RLock()


def unshare_rotary() -> None:
    """Models of one shape would get one rotary module, whose table a reload of either takes away for a while."""
    from vllm.model_executor.layers import rotary_embedding

    rotary_embedding._ROPE_DICT.clear()


def has_engine() -> bool:
    return groups.users > 0
