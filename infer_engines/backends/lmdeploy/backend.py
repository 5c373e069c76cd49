"""LMDeploy behind our backend interface."""

import contextlib
import gc
import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from infer_engines import devices
from infer_engines.backends.base import Adapter, GenerateJob, Job, Output
from infer_engines.backends.external.backend import ExternalBackend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.lmdeploy.driver import Driver
from infer_engines.backends.lmdeploy.requests import Requests
from infer_engines.backends.lmdeploy.thread import EventThread
from infer_engines.errors import EngineError
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.transfer.grouping import Regrouping, Tensors

_NEVER = {
    Capability.ADAPTERS: "update_weights(model) folds one into the weights",
    Capability.BEAM_SEARCH: "",
    Capability.WEIGHT_READ_BACK: "",
}


class LmdeployBackend(ExternalBackend):
    name = "lmdeploy"

    def __init__(self, checkpoint: Checkpoint, driver: Driver, thread: EventThread) -> None:
        super().__init__(checkpoint)
        self.info = replace(self.info, max_model_len=driver.max_model_len)
        self.max_num_seqs = driver.max_num_seqs
        self.lacking = _NEVER | driver.lacking
        self.capabilities = frozenset(Capability).difference(self.lacking)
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

    def write_weights(self, weights: Iterable[tuple[str, Tensor]]) -> int:
        regrouping = Regrouping(self.layout(), self._driver.group_of)
        groups = self._groups(regrouping, weights)
        if (group := next(groups, None)) is None:  # a source that fails at once leaves the engine as it was
            return 0
        self._thread.call(self._requests.suspend)
        self._thread.call(self._driver.begin_update)
        for following in itertools.chain(groups, [None]):  # one ahead, since the last must say that it is the last
            assert group is not None
            tensors = self.layout().conversions.as_saved(group)
            for device in {tensor.device for tensor in tensors.values()}:
                devices.synchronize(device)  # they were made on the caller's stream
            self._thread.call(partial(self._driver.write, tensors, is_last=following is None))
            group = following
        return regrouping.bytes

    def refresh(self, adapter: Adapter | None = None) -> None:
        self.flush_cache()

    def sleep(self, *, discard: bool) -> None:
        self.flush_cache()  # the index of cached prefixes would outlive their blocks
        self._thread.call(partial(self._driver.sleep, discard=discard))

    def wake_up(self) -> None:
        devices.empty_cache(self._driver.device)  # what the trainer's allocator holds
        self._thread.call(self._driver.wake_up)

    def flush_cache(self) -> None:
        self._thread.call(self._requests.suspend)
        self._thread.call(self._driver.flush_cache)

    def stats(self) -> EngineStats:
        self._thread.call(self._requests.settle)
        return self._thread.call(lambda: EngineStats(*self._requests.counts(), *self._driver.kv_blocks()))

    def close(self) -> None:
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(devices.empty_cache, self._driver.device)
            cleanup.callback(gc.collect)
            cleanup.callback(super().close)
            cleanup.callback(self._thread.close)
            with contextlib.suppress(EngineError):  # a request that will not stop must not keep us from closing
                self._thread.call(self._requests.suspend)
            self._thread.call(self._driver.close)

    def _groups(self, regrouping: Regrouping, weights: Iterable[tuple[str, Tensor]]) -> Iterator[Tensors]:
        sent: set[str] = set()
        for group in regrouping.whole_groups(weights):
            sent.update(group)
            yield group
        self._driver.check_update(sent.union(*regrouping.unfinished.values()))
        yield from regrouping.unfinished.values()
