"""Lets the CPU's recorder stand in for CUDA's."""

from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import InterpretedFunction

from infer_engines.backends.native.cpu.recorder import launch


def record_launches(monkeypatch):
    """A replay then repeats each interpreted launch, with the same grid and addresses."""

    def unseen(kernel, arguments, options):
        with _disable_current_modes():
            run(kernel, *arguments, **options)

    run = InterpretedFunction.run
    monkeypatch.setattr(InterpretedFunction, "run", lambda kernel, *a, **k: launch(unseen, kernel, a, k))
