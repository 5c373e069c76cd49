"""As it starts, vLLM takes the process for its own. This gives the caller its state back."""

import contextlib
import gc
import os
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from infer_engines import devices

_IN_PROCESS_CORE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_OVERWRITTEN = (
    "LD_PRELOAD",
    "LOCAL_WORLD_SIZE",
    "OMP_NUM_THREADS",
    "VLLM_OMP_NUM_THREADS_SET_BY_VLLM",
    "VLLM_PLUGINS",
    *_IN_PROCESS_CORE,
)


@contextlib.contextmanager
def left_alone(device: torch.device, model: nn.Module) -> Iterator[None]:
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
