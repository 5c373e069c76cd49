"""xLLM behind our backend interface. It lives in the child process."""

from typing import Any

from infer_engines.backends.base import GenerateJob, Job, Output
from infer_engines.backends.external.backend import ExternalBackend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.xllm.driver import Driver
from infer_engines.backends.xllm.folder import FolderWriter, ModelFolder
from infer_engines.backends.xllm.requests import Requests, check_settings
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.lora import Adapter
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.transfer.writer import WeightWriter


class XllmBackend(ExternalBackend):
    name = "xllm"

    def __init__(
        self, checkpoint: Checkpoint, folder: ModelFolder, options: dict[str, Any], lacking: dict[Capability, str]
    ) -> None:
        super().__init__(checkpoint)
        self.max_num_seqs = options["max_seqs_per_batch"]
        self._support_all_but(lacking)
        self._folder, self._options = folder, options
        self._requests = Requests(self.info, folder)
        self._is_asleep = self._has_cached = self._is_loaded = False
        self._driver: Driver | None = None  # a live module's weights come with the first update
        if folder.has_weights:
            self._load()

    def check(self, job: Job) -> None:
        assert isinstance(job, GenerateJob)
        check_settings(job)
        if len(job.images) > (limit := self._options["limit_image_per_prompt"]):
            raise UnsupportedError(f"the xllm backend takes {limit} images in a prompt: see limit_image_per_prompt")

    def add(self, job: Job) -> None:
        assert isinstance(job, GenerateJob)
        self._folder.tokenizer.check(job)  # `check` may see a job before its images are read
        self._requests.add(job)

    def step(self) -> list[Output]:
        if self._driver is None or not self._is_loaded:
            raise WeightSyncError("xLLM lost its weights in a reload that failed: send a complete update")
        self._has_cached = self._options["enable_prefix_cache"]
        return self._requests.step(self._driver)

    def cancel(self, job_id: int, index: int | None = None) -> None:
        if index is None:  # one sample is cancelled at a stop string, and by then it has been delivered whole
            self._requests.cancel(job_id)

    def weight_writer(self) -> WeightWriter:
        return FolderWriter(self._folder, on_saved=lambda: None if self._is_asleep else self._load())

    def refresh(self, adapter: Adapter | None = None) -> None:
        """Loading has emptied the prefix cache."""

    def sleep(self, *, discard: bool) -> None:
        """At either level the folder keeps the weights."""
        assert self._driver is not None
        self._requests.suspend(self._driver)
        self._is_asleep, self._is_loaded, self._has_cached = True, False, False
        self._driver.sleep()

    def wake_up(self) -> None:
        self._load()
        self._is_asleep = False

    def flush_cache(self) -> None:
        if not self._has_cached:
            return
        if why := self.lacking.get(Capability.WEIGHT_UPDATE):
            raise UnsupportedError(
                f"the xllm backend does flush_cache by reloading, and {why}: pass enable_prefix_cache=False"
            )
        self._load()

    def stats(self) -> EngineStats:
        return EngineStats(*self._requests.counts())

    def close(self) -> None:
        if self._driver is not None:
            self._driver.close()
        super().close()

    def _load(self) -> None:
        self._folder.check_unchanged()
        if self._driver is None:
            self._driver = Driver(self._folder.path, self._options)
        else:
            self._requests.suspend(self._driver)
            self._is_loaded = self._has_cached = False
            self._driver.reload(self._folder.path)
        self._is_loaded = True
