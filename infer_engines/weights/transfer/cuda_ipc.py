"""Buckets in GPU memory that two processes on one machine share.

It calls the CUDA driver itself. torch's own sharing exports a whole block of its allocator, counts the readers in a
file in `/dev/shm` that outlives a killed sender, and never frees what a killed reader had open.
"""

import contextlib
import ctypes
import secrets
from ctypes import byref, c_size_t, c_uint64
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.weights.transfer.buckets import SLOTS, Transport

_LAZY_ENABLE_PEER_ACCESS = 1
_TOKEN_BYTES = 16


class _IpcMemHandle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


@dataclass(frozen=True)
class GpuHandle:
    """Both are in hex. The memory begins with the token until the first bucket is sent."""

    handle: str
    token: str


class CudaIpcTransport(Transport):
    """Each end has one bucket of its own in torch's memory, and copies between that and the shared slots."""

    def __init__(self, slot_bytes: int, device: torch.device, handle: GpuHandle | None = None) -> None:
        """The receiver gives the sender's `handle`. Raises `OSError` if this process cannot take part."""
        super().__init__(slot_bytes, device)
        self._shared, self._exits = c_uint64(), contextlib.ExitStack()
        try:
            self.handle = self._export() if handle is None else self._open(handle)
        except (OSError, RuntimeError, ValueError, AttributeError) as error:  # also a full GPU, or an old driver
            self.close()
            raise OSError(f"CUDA IPC failed: {error}") from None

    def send(self, number: int, size: int) -> bytes:
        self._call("cuMemcpyDtoD_v2", self._address(number), c_uint64(self.slot(number).data_ptr()), c_size_t(size))
        return b""

    def finish(self, number: int, size: int, payload: memoryview) -> Tensor:
        self._call("cuMemcpyDtoD_v2", c_uint64(self.slot(number).data_ptr()), self._address(number), c_size_t(size))
        return self.slot(number)

    def close(self) -> None:
        with contextlib.suppress(OSError, RuntimeError):
            self._exits.close()
        super().close()

    def _export(self) -> GpuHandle:
        token, exported = secrets.token_bytes(_TOKEN_BYTES), _IpcMemHandle()
        self.slot(0)[:_TOKEN_BYTES] = torch.frombuffer(bytearray(token), dtype=torch.uint8)
        self._call("cuMemAlloc_v2", byref(self._shared), c_size_t(SLOTS * self.slot_bytes))
        self._exits.callback(self._call, "cuMemFree_v2", self._shared)
        self.send(0, _TOKEN_BYTES)
        self._call("cuIpcGetMemHandle", byref(exported), self._shared)
        return GpuHandle(bytes(exported).hex(), token.hex())

    def _open(self, handle: GpuHandle) -> GpuHandle:
        exported = _IpcMemHandle.from_buffer_copy(bytes.fromhex(handle.handle))
        self._call("cuIpcOpenMemHandle_v2", byref(self._shared), exported, _LAZY_ENABLE_PEER_ACCESS)
        self._exits.callback(self._call, "cuIpcCloseMemHandle", self._shared)
        if bytes(self.finish(0, _TOKEN_BYTES, memoryview(b""))[:_TOKEN_BYTES].tolist()).hex() != handle.token:
            raise OSError("the memory is not the sender's")
        return handle

    def _address(self, number: int) -> c_uint64:
        return c_uint64(self._shared.value + number % SLOTS * self.slot_bytes)

    def _call(self, function: str, *arguments: object) -> None:
        with devices.activate(self.device):
            devices.synchronize(self.device)  # which also makes torch's context the current one on this thread
            if status := getattr(_driver(), function)(*arguments):
                raise OSError(f"{function} gave CUDA error {status}")
            devices.synchronize(self.device)  # a copy on the device does not wait


@cache
def _driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")
