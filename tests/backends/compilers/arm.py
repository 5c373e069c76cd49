"""The kernels built for Arm and run under qemu, behind the same Python as this machine's own."""

import contextlib
import ctypes
import struct
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch

from infer_engines.backends.native.cpu import build
from infer_engines.backends.native.cpu.kernels import Kernels

GCC = ("aarch64-linux-gnu-gcc",)
COMPILERS = {"gcc": GCC, "clang": ("clang", "--target=aarch64-linux-gnu")}
_QEMU = ("qemu-aarch64", "-cpu", "cortex-a72", "-L", "/usr/aarch64-linux-gnu")  # with NEON and nothing newer
_START = 1 << 36  # of the tensors in the emulated process


def compile_for_arm(compiler, dtype, folder):
    flags = (*build.FLAGS, build.ELEMENTS[dtype], "-Wall", "-Werror")
    return build.compile_library(COMPILERS[compiler], flags, folder / "kernels.so")


class EmulatedKernels(Kernels):
    """Each call takes along every tensor whose address the test has asked for, and brings back their new values."""

    def __init__(self, dtype, server):
        self._server, self.tensors = server, {}
        super().__init__(dtype)

    def function(self, name, arguments):
        return partial(self._call, name, arguments.replace(" ", ""))

    def _call(self, name, kinds, *arguments):
        typed = list(zip(kinds, arguments, strict=True))
        structures = {ctypes.addressof(value._obj): value._obj for _, value in typed if hasattr(value, "_obj")}
        sizes = {start: tensor.untyped_storage().nbytes() for start, tensor in self.tensors.items()}
        sizes |= {start: ctypes.sizeof(structure) for start, structure in structures.items()}
        offsets, memory = {}, bytearray()
        for start, size in sizes.items():
            offsets[start] = len(memory)
            memory += ctypes.string_at(start, size) + bytes(-size % 64)

        def moved(word):
            """An address as the emulated process knows it. Any other number stays."""
            start = next((start for start, size in sizes.items() if start <= word < start + size), None)
            return word if start is None else _START + offsets[start] + word - start

        # Structures and tables of addresses hold pointers too.
        holders = [*structures, *(start for start, tensor in self.tensors.items() if tensor.dtype is torch.int64)]
        pointers = {}
        with memoryview(memory).cast("q") as words:
            for start in holders:
                for index in range(offsets[start] // 8, (offsets[start] + sizes[start]) // 8):
                    if (new := moved(words[index])) != words[index]:
                        pointers[index], words[index] = (words[index], new), new

        floats = [value for kind, value in typed if kind == "f"]
        integers = [
            moved(ctypes.addressof(value._obj) if hasattr(value, "_obj") else value or 0)
            for kind, value in typed
            if kind != "f"
        ]
        padded = (*floats, *[0] * (8 - len(floats)), *integers, *[0] * (48 - len(integers)))
        self._server.stdin.write(struct.pack("64s8f50q", name.encode(), *padded, _START, len(memory)) + memory)
        self._server.stdin.flush()
        assert self._server.stdout.readinto(memory) == len(memory), f"{name} crashed"
        with memoryview(memory).cast("q") as words:
            for index, (old, new) in pointers.items():
                if words[index] == new:  # or it was an output, whose memory had once held an address
                    words[index] = old
        for start, offset in offsets.items():
            ctypes.memmove(start, bytes(memory[offset : offset + sizes[start]]), sizes[start])


@contextlib.contextmanager
def emulated(library, dtype):
    program, source = library.with_name("server"), Path(__file__).with_name("arm_server.c")
    subprocess.run([*GCC, source, "-Wl,--no-as-needed", "-lgomp", "-o", program], check=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*_QEMU, program, library], **pipes) as server, pytest.MonkeyPatch.context() as patch:
        kernels, data_ptr = EmulatedKernels(dtype, server), torch.Tensor.data_ptr

        def noted(tensor):
            kernels.tensors[tensor.untyped_storage().data_ptr()] = tensor
            return data_ptr(tensor)

        patch.setattr(torch.Tensor, "data_ptr", noted)
        yield kernels
