"""SGLang behind our backend interface, in the process that holds its `Engine`."""

import contextlib
from collections.abc import Callable
from typing import Any

from infer_engines.backends.base import GenerateJob, Job, Output, ScoreJob
from infer_engines.backends.external import limits
from infer_engines.backends.external.backend import USUALLY_LACKING, ExternalBackend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.external.settings import check_score_temperature
from infer_engines.backends.sglang.driver import Driver
from infer_engines.backends.sglang.requests import IMAGE_MODEL_TYPES, Requests
from infer_engines.errors import UnsupportedError
from infer_engines.models.info import sliding_window
from infer_engines.protocol import Capability, EngineStats
from infer_engines.sampling.extras import check_extras
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.grouping import GroupWriter, Tensors
from infer_engines.weights.transfer.writer import WeightWriter

_MEMORY = ("weights", "kv_cache", "cuda_graph")


class SglangBackend(ExternalBackend):
    name = "sglang"

    def __init__(self, checkpoint: Checkpoint, driver: Driver) -> None:
        state = driver.state()
        _fit_context(checkpoint, state)
        super().__init__(checkpoint)
        self._check_loaded(state["never_loaded"])
        self.max_num_seqs = state["max_num_seqs"]
        self._driver = driver
        self._requests = Requests(driver, self.info.vision)
        self._is_asleep = False
        self._support_all_but(self._lacking(is_packed=state["is_packed"]))

    def check(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            check_extras(job, self.name)
        elif isinstance(job, ScoreJob):
            check_score_temperature(job, self.name)
            if job.images and self.info.vision and self.info.vision.placeholder_id in job.token_ids[job.start :]:
                raise UnsupportedError("the sglang backend cannot score an image's tokens: put start after the last")

    def check_alive(self) -> None:
        self._driver.check_alive()

    def add(self, job: Job) -> None:
        self._requests.add(job)

    def step(self) -> list[Output]:
        return self._requests.step()

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._requests.cancel(job_id, index)

    def weight_writer(self) -> WeightWriter:
        return _Writer(self.layout(), self._driver, self.flush_cache, is_asleep=self._is_asleep)

    def sleep(self, *, discard: bool) -> None:
        self.flush_cache()  # which waits for aborted requests, as releasing does not
        self._driver.release(*_MEMORY)
        self._is_asleep = True

    def wake_up(self) -> None:
        self._driver.resume(*_MEMORY)
        self._is_asleep = False

    def flush_cache(self) -> None:
        if not self._is_asleep:  # or it is empty, and its tables are unmapped
            self._requests.suspend()
            self._driver.flush_cache()

    def stats(self) -> EngineStats:
        self._requests.drain()
        state = self._driver.state()
        running = min(state["running"], len(self._requests))
        return EngineStats(
            running, len(self._requests) - running, state["pages_used"], state["pages"], state["preemptions"]
        )

    def close(self) -> None:
        try:
            self._driver.close()
        finally:
            super().close()

    def _check_loaded(self, skipped: list[str]) -> None:
        """A checkpoint may also have tensors that transformers has no use for either."""
        layout = self.layout()
        specs = [(name, layout.specs[name]) for name in skipped if name in layout.specs]
        if needed := [name for name, spec in specs if spec.owner not in layout.tied_owners]:
            raise UnsupportedError(
                f"the sglang backend cannot run this model: SGLang's has no place for {', '.join(needed[:5])}"
            )

    def _lacking(self, *, is_packed: bool) -> dict[Capability, str]:
        lacking = USUALLY_LACKING.copy()
        if not self._checkpoint.info.tokenizer.is_fast:
            lacking[Capability.REASONING_BUDGET] = "it needs a fast tokenizer"
        if self._checkpoint.config.model_type not in IMAGE_MODEL_TYPES:
            lacking[Capability.IMAGES] = f"it takes them only for {' and '.join(IMAGE_MODEL_TYPES)} models"
        if not self._driver.arguments["enable_memory_saver"]:
            lacking[Capability.SLEEP] = "it needs an accelerator, enable_memory_saver, and expandable_segments off"
        if self._checkpoint.is_quantised or self._driver.arguments.get("quantization"):
            lacking[Capability.WEIGHT_UPDATE] = "the model is quantised"
        elif is_packed:
            lacking[Capability.WEIGHT_UPDATE] = "SGLang has repacked the weights for this CPU"
        elif self._driver.arguments.get("cpu_offload_gb"):
            lacking[Capability.WEIGHT_UPDATE] = "some of the weights are offloaded by cpu_offload_gb"
        return lacking


class _Writer(GroupWriter):
    def __init__(self, layout: Layout, driver: Driver, flush_cache: Callable[[], None], *, is_asleep: bool) -> None:
        super().__init__(layout)
        self._driver, self._flush_cache, self._is_asleep = driver, flush_cache, is_asleep
        self._afterwards = contextlib.ExitStack()

    def begin(self) -> None:
        self._flush_cache()
        if self._is_asleep:
            self._driver.resume("weights")
            self._afterwards.callback(self._driver.release, "weights")
        self._driver.begin_update()
        self._afterwards.callback(self._driver.end_update)

    def send(self, bucket: Tensors) -> None:
        """Each with a storage of its own, by which the scheduler tells whether it was read."""
        is_whole = {name: tensor.nbytes == tensor.untyped_storage().nbytes() for name, tensor in bucket.items()}
        self._driver.write({name: tensor if is_whole[name] else tensor.clone() for name, tensor in bucket.items()})

    def commit(self) -> int:
        self.flush(unfinished_too=True)
        self._afterwards.close()
        return self.bytes

    def abort(self) -> None:
        self._afterwards.close()


def _fit_context(checkpoint: Checkpoint, state: dict[str, Any]) -> None:
    # Some of SGLang's models have no window, as Mistral, and some one that is a token too wide.
    if (window := sliding_window(checkpoint.text_config)) and state["windows"] != [window]:
        limits.limit_context(checkpoint, "sglang", window, "SGLang would attend past this model's sliding window")
    # A request that leaves less than two pages free ends early, or is never admitted.
    room = min(state["max_input_tokens"], (state["pages"] - 2) * state["page_size"])
    why = "the KV cache holds no more, unless mem_fraction_static or max_total_tokens is raised"
    limits.limit_context(checkpoint, "sglang", room, why)
