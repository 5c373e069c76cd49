"""Notices that a trainer has begun to work on a device that an engine's KV cache fills."""

import os
from collections.abc import Callable

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook


class ForwardWatch:
    """Calls `on_forward` before any module on the device runs, from any thread, until it is closed.

    The hook is torch's global one, since a hook on the trainer's module would be copied and saved with it.
    """

    def __init__(self, device: torch.device, on_forward: Callable[[], None], ignore: Callable[[], bool]) -> None:
        self._device, self._on_forward, self._ignore = device, on_forward, ignore
        self._pid = os.getpid()
        self._handle = register_module_forward_pre_hook(self)

    def __call__(self, module: nn.Module, inputs: object) -> None:
        if torch.compiler.is_compiling() or self._ignore() or os.getpid() != self._pid:
            return
        if (first := next(module.parameters(), None)) is not None and first.device == self._device:
            self._on_forward()

    def close(self) -> None:
        self._handle.remove()
