"""LMDeploy behind our backend interface."""

import contextlib
import gc
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from infer_engines import devices
from infer_engines.backends.base import GenerateJob, Job, Output
from infer_engines.backends.external.backend import USUALLY_LACKING, ExternalBackend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.lmdeploy.driver import Driver
from infer_engines.backends.lmdeploy.requests import Requests
from infer_engines.backends.lmdeploy.thread import EventThread
from infer_engines.errors import EngineError
from infer_engines.protocol import EngineStats
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.grouping import GroupWriter, Tensors
from infer_engines.weights.transfer.writer import WeightWriter


class LmdeployBackend(ExternalBackend):
    name = "lmdeploy"

    def __init__(self, checkpoint: Checkpoint, driver: Driver, thread: EventThread) -> None:
        super().__init__(checkpoint)
        self.info = replace(self.info, max_model_len=driver.max_model_len)
        self.max_num_seqs = driver.max_num_seqs
        self._support_all_but(USUALLY_LACKING | driver.lacking)
        self._driver = driver
        self._thread = thread
        self._requests = Requests(driver)

    def check(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            self._driver.check(job)

    def check_alive(self) -> None:
        self._driver.check_alive()

    def check_update(self, names: Collection[str] | None) -> None:
        if names is not None:
            self._driver.check_update(names)

    def add(self, job: Job) -> None:
        self._thread.call(partial(self._requests.add, job))

    def step(self) -> list[Output]:
        return self._thread.call(self._requests.step)

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._thread.call(partial(self._requests.cancel, job_id, index))

    def weight_writer(self) -> WeightWriter:
        return _Writer(self.layout(), self._driver, self._thread, self._requests)

    def sleep(self, *, discard: bool) -> None:
        self.flush_cache()  # the index of cached prefixes would outlive their blocks
        self._thread.call(partial(self._driver.sleep, discard=discard))

    def wake_up(self) -> None:
        self._driver.empty_caches()
        self._thread.call(self._driver.wake_up)

    def flush_cache(self) -> None:
        self._thread.call(self._requests.suspend)
        self._thread.call(self._driver.flush_cache)

    def stats(self) -> EngineStats:
        self._thread.call(self._requests.drain)
        return self._thread.call(lambda: EngineStats(*self._requests.counts(), *self._driver.kv_blocks()))

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self._driver.empty_caches)
            cleanup.callback(gc.collect)
            cleanup.callback(super().close)
            cleanup.callback(self._thread.close)
            with contextlib.suppress(EngineError):  # a request that will not stop must not keep us from closing
                self._thread.call(self._requests.suspend)
            self._thread.call(self._driver.close)


class _Writer(GroupWriter):
    """Sends one group at a time, and holds the latest back, since the last must say that it is the last."""

    def __init__(self, layout: Layout, driver: Driver, thread: EventThread, requests: Requests) -> None:
        super().__init__(layout, driver.group_of, bucket_bytes=0)
        self._driver, self._thread, self._requests = driver, thread, requests
        self._held: Tensors | None = None
        self.is_staging = driver.stages_updates

    def send(self, bucket: Tensors) -> None:
        if self._held is None:
            self._thread.call(self._requests.suspend)
            self._thread.call(self._driver.begin_update)
        else:
            self._thread.call(partial(self._driver.write, self._synchronized()))
        self._held = bucket

    def commit(self) -> int:
        self._driver.check_update(self.received)
        self.flush(unfinished_too=True)
        is_partial = any(spec.owner not in self.received for spec in self._layout.specs.values())
        self.is_staging = False
        self._thread.call(partial(self._driver.finish_update, self._synchronized(), is_partial=is_partial))
        return self.bytes

    def abort(self) -> None:
        self._held = None
        with contextlib.suppress(EngineError):  # it was closed meanwhile
            self._thread.call(self._driver.abort_update)

    def _synchronized(self) -> Tensors:
        assert self._held is not None
        for device in {tensor.device for tensor in self._held.values()}:
            devices.synchronize(device)  # they were made on the caller's stream
        return self._held
