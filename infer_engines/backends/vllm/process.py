"""What vLLM keeps once for a whole process, which several engines and a trainer may share."""

import logging
import os
import threading
from typing import Any

from torch import distributed

from infer_engines.weights.sharding import has_other_ranks, in_process_group

_QUIET = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING", "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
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


groups = _Groups()

# The current config and a forward pass's context are global too, so engines in this process take turns.
turn = threading.RLock()


def unshare_rotary() -> None:
    """Models of one shape would get one rotary module, whose table a reload of either takes away for a while."""
    from vllm.model_executor.layers import rotary_embedding

    rotary_embedding._ROPE_DICT.clear()


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", "0"))


def has_engine() -> bool:
    return groups.users > 0
