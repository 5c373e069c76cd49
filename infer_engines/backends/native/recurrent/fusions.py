"""Gives a mixer a copy of its own `forward` that finds kernels among its globals, and leaves its class as it is."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.recurrent import RecurrentKernels
from infer_engines.backends.native.fusions.rebinding import rebind
from infer_engines.backends.native.recurrent.substitutes import ConvolutionStep, DeltaRule, StateSpaceStep, Substitute
from infer_engines.weights.trees import home_of


class RecurrentFusions:
    def __init__(self, substitutes: Sequence[Substitute]) -> None:
        self._substitutes = substitutes
        self._tested: dict[object, Callable[..., Any]] = {}  # by the function that each stands for

    def only(self, *kinds: type[Substitute]) -> "RecurrentFusions":
        return RecurrentFusions([each for each in self._substitutes if isinstance(each, kinds)])

    def use_in_(self, view: Any) -> None:
        rebound = functools.cache(functools.partial(self._rebound, device=next(view.parameters()).device))
        for module in view.modules():
            if "forward" not in vars(module) and (forward := rebound(own := type(module).forward)) is not own:
                # Bound to the module itself, it would make a cycle, and keep the weights after they are dropped.
                vars(module)["forward"] = MethodType(forward, copy.copy(module))

    def _rebound(self, function: Any, device: torch.device, callers: tuple[object, ...] = ()) -> Any:
        """It goes through decorators and into the same file's helpers. With nothing to change, it is `function`."""
        if not isinstance(function, FunctionType) or function in callers:
            return function
        callers, scope, closure = (*callers, function), function.__globals__, function.__closure__ or ()
        if inner := getattr(function, "__wrapped__", None):
            if (new := self._rebound(inner, device, callers)) is inner:
                return function
            return rebind(function, {}, tuple(CellType(new) if cell == CellType(inner) else cell for cell in closure))
        changes = {}
        for name in filter(scope.__contains__, function.__code__.co_names):
            own = new = _plain(scope[name])
            if callable(own) and (found := next((s for s in self._substitutes if name.endswith(s.names)), None)):
                if own not in self._tested:
                    self._tested[own] = found.in_place_of(own, device)
                new = self._tested[own]
            elif isinstance(own, FunctionType) and own.__module__ == scope.get("__name__"):
                new = self._rebound(own, device, callers)
            if new is not own:
                changes[name] = new
        return rebind(function, changes) if changes else function


def fusions_on_cpu(kernels: Kernels) -> RecurrentFusions:
    bound = RecurrentKernels(kernels)
    convolution = ConvolutionStep(bound.convolve_token_, kernels.dtype)
    return RecurrentFusions([DeltaRule(bound.delta_rule_), StateSpaceStep(bound.state_space_step_), convolution])


def fusions_on_cuda() -> RecurrentFusions | None:
    if find_spec("fla"):  # transformers then calls its kernels
        return None
    from infer_engines.backends.native.cuda.delta_rule import delta_rule_

    return RecurrentFusions([DeltaRule(delta_rule_)])


def _plain(value: Any) -> Any:
    """Where the `kernels` package is installed, it has wrapped each of these functions in a module."""
    if isinstance(value, torch.nn.Module) and home_of(forward := type(value).forward).startswith("kernels."):
        return inspect.getclosurevars(forward).nonlocals.get("func", value)
    return value
