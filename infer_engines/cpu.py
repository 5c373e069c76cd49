"""The host's CPU: its instructions, its free memory and its OpenMP threads."""

import contextlib
import ctypes
import functools
import mmap
import sys
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_HUGE_PAGE = 2 << 20
_OMP_PAUSE_SOFT = 1


def has_bf16() -> bool:
    if hasattr(torch.cpu, "get_capabilities"):
        found = torch.cpu.get_capabilities()
        return any(found.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return bool(torch.cpu._is_avx512_bf16_supported())  # noqa: SLF001


def free_bytes() -> int:
    free = int(psutil.virtual_memory().available)
    with contextlib.suppress(OSError, ValueError):  # no container, or one without a limit
        limit = int((_CGROUP / "memory.max").read_text())
        free = min(free, limit - psutil.Process().memory_info().rss)
    return max(free, 0)


def prefer_huge_pages_(tensor: torch.Tensor) -> torch.Tensor:
    """They are faster to map, and to read in any order. Linux often gives them only to memory that asks."""
    if sys.platform == "linux":
        start = tensor.data_ptr() + -tensor.data_ptr() % _HUGE_PAGE
        length = max(tensor.data_ptr() + tensor.nbytes - start, 0) // _HUGE_PAGE * _HUGE_PAGE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)
    return tensor


def release_workers() -> None:
    """Let go of the calling thread's idle OpenMP workers. They come back, in about 0.1 ms, with its next operator.

    GNU OpenMP keeps a team for each thread that has computed, and stops spinning between operators once the teams
    outnumber the cores. That slows the engine's thread, and the trainer's too, so whichever rests gives up its team.
    """
    if pause := _gnu_openmp_pause():
        pause(_OMP_PAUSE_SOFT)


@functools.cache
def _gnu_openmp_pause() -> Callable[[int], int] | None:
    if sys.platform != "linux":
        return None
    libraries = ctypes.CDLL(torch._C.__file__)  # noqa: SLF001
    # In Intel's and LLVM's runtimes a pause reaches every thread, and they do not have the problem.
    if hasattr(libraries, "__kmpc_fork_call") or hasattr(ctypes.CDLL(None), "__kmpc_fork_call"):
        return None
    return getattr(libraries, "omp_pause_resource_all", None)
