"""Runs a blocking call, such as `generate` or a vision encoder, a piece at a time."""

import contextvars
import queue
import threading
from collections.abc import Callable

import torch

from infer_engines import cpu, devices
from infer_engines.backends.base import Output

Emit = Callable[[list[Output]], None]


class _Stopped(BaseException):
    """Unwinds the call from inside one of its callbacks."""


class Stepper:
    """`work(emit)` runs on a thread of its own, but only during `step`: each `emit` ends a step and waits for the next.

    So `work` never races with the engine's thread, and an abort or a weight update falls between two tokens.
    """

    def __init__(self, work: Callable[[Emit], list[Output]], device: torch.device) -> None:
        self.finished = False
        self._resume: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._results: queue.SimpleQueue[list[Output] | BaseException] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._run, work, device, devices.current_stream(device)),
            name="swiftlite-generate",
            daemon=True,
        )
        self._thread.start()

    def step(self) -> list[Output]:
        """Raises what `work` raised."""
        cpu.release_workers()
        self._resume.put(True)
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        return result

    def close(self) -> None:
        self._resume.put(False)
        self._thread.join()

    def _run(self, work: Callable[[Emit], list[Output]], device: torch.device, stream: object) -> None:
        result: list[Output] | BaseException
        try:
            self._wait_for_step()
            with torch.inference_mode(), devices.activate(device), devices.on_stream(device, stream):
                result = work(self._emit)
        except _Stopped:
            return
        except BaseException as error:
            result = error
        self.finished = True
        self._results.put(result)

    def _emit(self, outputs: list[Output]) -> None:
        self._results.put(outputs)
        self._wait_for_step()

    def _wait_for_step(self) -> None:
        if not self._resume.get():
            raise _Stopped
