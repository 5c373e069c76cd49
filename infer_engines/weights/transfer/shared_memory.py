"""Buckets in memory that two processes of one user share, on Linux.

The memory is a `memfd`. It has no path, takes nothing from `/dev/shm`, and is gone with the last process that maps it.
The receiver opens it through `/proc`, which the kernel allows only to the sender's own user. Finding its random name
there is the proof that the two are on one machine.
"""

import contextlib
import ctypes
import mmap
import os
import secrets
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from infer_engines.weights.transfer.buckets import SLOTS, Transport

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


@dataclass(frozen=True)
class MemoryHandle:
    pid: int
    descriptor: int
    token: str


class SharedMemory:
    """The sender's. It takes no memory until `map` is called, and keeps its pages from one update to the next."""

    def __init__(self, slot_bytes: int) -> None:
        """Raises `OSError` where there is no such memory."""
        if sys.platform != "linux" or not hasattr(libc := ctypes.CDLL(None, use_errno=True), "memfd_create"):
            raise OSError("this system has no memfd_create")
        token = secrets.token_hex(16)
        descriptor = libc.memfd_create(_name(token).encode(), _CLOSE_ON_EXEC)  # some builds of Python lack `os`'s
        if descriptor < 0:
            raise OSError(ctypes.get_errno(), "memfd_create failed")
        weakref.finalize(self, os.close, descriptor)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, SLOTS * slot_bytes)
        self.slot_bytes, self.handle = slot_bytes, MemoryHandle(os.getpid(), descriptor, token)
        self._memory: Tensor | None = None

    def map(self) -> "SharedMemoryTransport":
        if self._memory is None:
            # Now a lack of memory is an `OSError`. At the first write to a page it would be a SIGBUS.
            os.posix_fallocate(self.handle.descriptor, 0, SLOTS * self.slot_bytes)
            self._memory = _mapped(self.handle.descriptor, self.slot_bytes)
        return SharedMemoryTransport(self._memory)


class SharedMemoryTransport(Transport):
    def __init__(self, memory: Tensor) -> None:
        super().__init__(len(memory) // SLOTS)
        self._slots = dict(enumerate(memory.chunk(SLOTS)))

    @classmethod
    def open(cls, handle: MemoryHandle, slot_bytes: int) -> "SharedMemoryTransport":
        """The receiver's end. Raises `OSError` unless the sender is on this machine, and lets us read its memory."""
        if sys.platform != "linux":
            raise OSError("this system has no /proc")
        with contextlib.ExitStack() as exits:
            # On another machine the numbers may be those of any file, and `O_PATH` does not open it.
            exits.callback(os.close, found := os.open(f"/proc/{handle.pid}/fd/{handle.descriptor}", os.O_PATH))
            path = Path(f"/proc/self/fd/{found}")
            if str(path.readlink()) != f"/memfd:{_name(handle.token)} (deleted)":
                raise OSError("the sender is on another machine")
            exits.callback(os.close, descriptor := os.open(path, os.O_RDWR))
            if os.fstat(descriptor).st_size != SLOTS * slot_bytes:
                raise OSError("the sender's memory has another size")
            return cls(_mapped(descriptor, slot_bytes))

    def slot(self, number: int) -> Tensor:
        return self._slots[number % SLOTS]

    def send(self, number: int, size: int) -> bytes:
        return b""

    def finish(self, number: int, size: int, payload: memoryview) -> Tensor:
        return self.slot(number)


def _name(token: str) -> str:
    return f"swiftlite-{token}"


def _mapped(descriptor: int, slot_bytes: int) -> Tensor:
    """It is unmapped with its last view."""
    return torch.frombuffer(mmap.mmap(descriptor, SLOTS * slot_bytes), dtype=torch.uint8)
