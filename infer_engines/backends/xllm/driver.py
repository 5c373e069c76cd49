"""Every call into xLLM.

They go to the `master` of its `LLM`. `LLM.generate` loses a whole batch to one failed request and spins for ever on a
missing one, and the other wrappers drop the result that says whether they worked. `LLM.finish` is never called: it
signals its own process, whose whole group the parent ends anyway.
"""

import queue
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from infer_engines.backends.external.backend import starting
from infer_engines.errors import EngineError, SwiftliteError, WeightSyncError


class Driver:
    """Made on the main thread, since xLLM sets signal handlers."""

    def __init__(self, model: Path, options: dict[str, Any]) -> None:
        import xllm

        with starting("xLLM"):
            self._master = xllm.LLM(str(model), **options).master
        self._xllm = xllm
        self._results: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._unanswered: set[int] = set()
        self._uncovered: set[int] = set()  # submitted since the latest `generate` began
        self._is_generating = self._is_closed = False
        self._thread = threading.Thread(target=self._generate, name="swiftlite-xllm", daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        """It has answered every request, also those that were cancelled."""
        with self._changed:
            return not self._unanswered

    def submit(self, key: int, text: str, image_urls: Sequence[str], fields: dict[str, Any]) -> None:
        """It joins the batch that is running. `results` then gives its `RequestOutput` or an error, once."""
        params = self._xllm.RequestParams()
        for name, value in fields.items():
            setattr(params, name, value)

        def receive(_: int, output: Any) -> bool:
            self._answer(key, output)
            return True

        with self._changed:
            self._unanswered.add(key)
        try:
            if isinstance(self._master, self._xllm.VLMMaster):
                self._master.handle_batch_request_with_image_urls([text], [[*image_urls]], [params], receive)
            else:
                self._master.handle_batch_request([text], [params], receive)
        except BaseException:
            with self._changed:
                self._unanswered.discard(key)
            raise
        with self._changed:
            self._uncovered.add(key)
            self._changed.notify_all()

    def results(self, timeout: float) -> list[tuple[int, Any]]:
        try:
            first = self._results.get(timeout=timeout)
        except queue.Empty:
            return []
        return [first, *(self._results.get() for _ in range(self._results.qsize()))]

    def drain(self) -> None:
        """Waits for every request, since none can be stopped, and drops the results."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._uncovered or self._is_generating))
        self.results(timeout=0)

    def sleep(self) -> None:
        if not (self._master.is_sleeping() or self._master.sleep()):
            raise EngineError("xLLM could not release its memory")

    def reload(self, model: Path) -> None:
        """Waking is the only thing that empties its prefix cache."""
        self.sleep()
        if not self._master.wake_up():
            raise EngineError("xLLM could not get its memory back")
        if not self._master.update_weights(str(model)):
            raise WeightSyncError("xLLM could not load the weights")

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()

    def _generate(self) -> None:
        while True:
            with self._changed:
                self._is_generating = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._uncovered or self._is_closed)
                if self._is_closed:
                    return
                covered, self._uncovered, self._is_generating = self._uncovered, set(), True
            reason = "xLLM ended its batch with no output for the request"
            try:
                self._master.generate()  # until nothing is left
            except Exception as error:
                reason = f"xLLM failed with {type(error).__name__}: {error}"
            for key in covered:
                self._answer(key, EngineError(reason))

    def _answer(self, key: int, result: object | SwiftliteError) -> None:
        with self._changed:
            if key in self._unanswered:
                self._unanswered.remove(key)
                self._results.put((key, result))
