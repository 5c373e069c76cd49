"""The faked device: torch's CUDA calls land on the CPU. It knows nothing of LMDeploy."""

import contextlib
import functools
import threading
import types

import torch
from torch.utils._device import _device_constructors

MEMORY = 64 << 20
_FACTORIES = ("arange", "as_tensor", "empty", "empty_like", "full", "ones", "rand", "randint", "tensor", "zeros")

_current = threading.local()


def current_index():
    return getattr(_current, "index", 0)


class _Finished:
    """A stream or an event. Work on the CPU is done when its call returns."""

    def __init__(self, *args, **kwargs):
        pass

    def query(self):
        return True

    def record_event(self, event=None):
        return event or _Finished()

    def record(self, *args):
        pass

    synchronize = wait = wait_event = wait_stream = record


def _on_cpu(value):
    is_cuda = isinstance(value, str | torch.device) and str(value).startswith("cuda")
    return "cpu" if is_cuda else value


def _redirected(function):
    @functools.wraps(function)
    def wrapper(*args, pin_memory=False, **kwargs):
        return function(*map(_on_cpu, args), **{name: _on_cpu(value) for name, value in kwargs.items()})

    return wrapper


@contextlib.contextmanager
def _device(device):
    before = current_index()
    _current.index = before if device is None else getattr(device, "index", device)
    try:
        yield
    finally:
        _current.index = before


def _nothing(*args, **kwargs):
    pass


def install(replace=setattr):
    """Code that asks for CUDA gets the CPU, and `torch.cuda.is_available()` stays false."""
    _device_constructors()  # the list that `with torch.device("meta")` goes by is made once, and needs the real ones
    for name in _FACTORIES:
        replace(torch, name, _redirected(getattr(torch, name)))
    replace(torch.Tensor, "to", _redirected(torch.Tensor.to))
    for name in ("cuda", "pin_memory"):
        replace(torch.Tensor, name, lambda tensor, *args, **kwargs: tensor)
    replace(torch.Tensor, "record_stream", _nothing)
    torch._C._cuda_clearCublasWorkspaces = _nothing
    stream = _Finished()
    runtime = {
        "Event": _Finished,
        "Stream": _Finished,
        "current_device": lambda: "cpu",
        "current_stream": lambda *_: stream,
        "device": _device,
        "empty_cache": _nothing,
        "get_device_name": lambda *_: "a CPU",
        "mem_get_info": lambda *_: (MEMORY, MEMORY),
        "stream": lambda _: contextlib.nullcontext(),
        "synchronize": _nothing,
    }
    for name, value in runtime.items():
        replace(torch.cuda, name, value)


def show_devices(count, replace=setattr):
    """For code that looks for a GPU before it runs."""
    runtime = {
        "current_device": current_index,
        "device_count": lambda: count,
        "get_device_properties": lambda *_: types.SimpleNamespace(major=8, minor=0),
        "is_available": lambda: True,
    }
    for name, value in runtime.items():
        replace(torch.cuda, name, value)
