"""The native engine's CUDA path on a CPU. A tape of operators stands in for a CUDA graph."""

import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from infer_engines import devices
from infer_engines.backends.native import paths
from infer_engines.backends.native.cuda import graphs


class Tape(TorchDispatchMode):
    """Like a graph, a replay runs none of the model's Python, and reads and writes the very memory that it recorded."""

    current = threading.local()

    def __init__(self):
        super().__init__()
        self.calls = []
        self.replays = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return self.record(operator, *args, **kwargs or {})

    def record(self, function, *args, **kwargs):
        with _disable_current_modes():
            result = function(*args, **kwargs)
            self.calls.append((function, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs, result))))
        return result

    def replay(self):
        self.replays += 1
        for function, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def install(monkeypatch, kernel):
    """`kernel` takes the place of Triton's compiled one. Returns the list to which each capture adds its tape."""
    tapes = []

    class Recorder:
        def capture(self, step):
            with Tape() as tape:
                Tape.current.tape = tape
                try:
                    step()
                finally:
                    Tape.current.tape = None
            tapes.append(tape)
            return tape.replay

    def launch(*arguments):
        if tape := getattr(Tape.current, "tape", None):
            return tape.record(kernel, *arguments)
        with _disable_current_modes():
            return kernel(*arguments)

    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(graphs, "Recorder", Recorder)
    monkeypatch.setattr(paths, "_triton_path", lambda: paths.Path(launch))
    return tapes
