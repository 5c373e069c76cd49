"""Notices an optimiser step on the tensors that an engine shares, which no request may run across."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

_guards: "weakref.WeakSet[OptimizerGuard]" = weakref.WeakSet()
_lock = threading.Lock()


class OptimizerGuard:
    """Calls `on_step(True)` before such a step and `on_step(False)` after it, for as long as its owner keeps it."""

    def __init__(self, shared_module: Callable[[], nn.Module | None], on_step: Callable[[bool], None]) -> None:
        self._shared_module, self._on_step = shared_module, on_step
        self._pid = os.getpid()
        with _lock:
            _register_hooks()
            _guards.add(self)

    def notify(self, stepped: Optimizer, is_stepping: bool) -> None:
        if os.getpid() == self._pid and (module := self._shared_module()) is not None:
            held = {id(parameter) for group in stepped.param_groups for parameter in group["params"]}
            if not held.isdisjoint(map(id, module.parameters())):
                self._on_step(is_stepping)


@cache
def _register_hooks() -> None:
    """Once, and never removed: a garbage collection could do that while torch iterates over its hooks."""
    register_optimizer_step_pre_hook(partial(_notify_all, True))
    register_optimizer_step_post_hook(partial(_notify_all, False))


def _notify_all(is_stepping: bool, stepped: Optimizer, *arguments: Any) -> None:
    with _lock:
        guards = [*_guards]
    for guard in guards:
        guard.notify(stepped, is_stepping)
