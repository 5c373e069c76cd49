"""vLLM behind our backend interface."""

import os
from collections.abc import Collection
from dataclasses import replace

import torch

from infer_engines.backends.base import GenerateJob, Job, Output, ScoreJob
from infer_engines.backends.external.backend import ExternalBackend
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.vllm import requests, speculation
from infer_engines.backends.vllm.adapters import LoraAdapters
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.images import Images
from infer_engines.backends.vllm.requests import Requests
from infer_engines.backends.vllm.weights import Weights, Writer
from infer_engines.logs import logger
from infer_engines.lora import Adapter, AdapterWeights
from infer_engines.protocol import Capability, EngineStats
from infer_engines.weights.transfer.writer import WeightWriter


class VllmBackend(ExternalBackend):
    name = "vllm"

    def __init__(self, checkpoint: Checkpoint, driver: Driver) -> None:
        super().__init__(checkpoint)
        config = driver.config
        if (context := config.model_config.max_model_len) < self.info.max_model_len:
            logger.warning("vLLM runs %s with a context of %d tokens, which is all that fits.", self.info.name, context)
            self.info = replace(self.info, max_model_len=context)
        self.max_num_seqs = config.scheduler_config.max_num_seqs
        self.colocated_group = driver.colocated_group
        self._driver = driver
        self._weights = Weights(checkpoint, driver)
        self._loras = None if config.lora_config is None else LoraAdapters(checkpoint, driver)
        vision = self.info.vision
        self._images = Images(vision, driver.image_processor) if vision and driver.image_processor else None
        self._requests = Requests(driver, self.info, self._loras, self._images)
        self._support_all_but(self._lacking())

    def check(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            requests.check_generation(job, self._driver.logprobs_mode)
            if self._driver.config.speculative_config is not None:
                speculation.check(job)
        elif isinstance(job, ScoreJob):
            requests.check_scoring(job, self.info.max_model_len)
        if job.images and self._images:
            self._images.prepare(job.images)

    def check_alive(self) -> None:
        self._driver.check_alive()

    def check_update(self, names: Collection[str] | None) -> None:
        self._weights.check(names or ())

    def check_adapter(self, adapter: AdapterWeights) -> None:
        assert self._loras is not None
        self._loras.check(adapter)

    def add(self, job: Job) -> None:
        self._requests.add(job)

    def step(self) -> list[Output]:
        return self._requests.step()

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._requests.cancel(job_id, index)

    def weight_writer(self) -> WeightWriter:
        return Writer(self._weights)

    def refresh(self, adapter: Adapter | None = None) -> None:
        if self._loras is not None and adapter is not None:
            self._loras.refresh(adapter)
        self._driver.forget_loras()
        self._driver.reset_caches()

    def fingerprints(self, adapter: Adapter | None) -> dict[str, int]:
        dtypes = {name: spec.dtype for name, spec in self.layout().specs.items()}
        return self._weights.fingerprints(dtypes, adapter.weights.loras if adapter else {})

    def base_fingerprint(self, name: str, dtype: torch.dtype) -> int | None:
        return self._weights.fingerprints({name: dtype}, {}).get(name)

    def sleep(self, *, discard: bool) -> None:
        self._driver.forget_loras()  # level 2 wipes their slots
        has_draft = getattr(self._driver.config.speculative_config, "method", None) == "draft_model"
        self._driver.sleep(2 if discard and not has_draft else 1)  # no update would bring a draft's weights back

    def wake_up(self) -> None:
        self._driver.wake_up()

    def flush_cache(self) -> None:
        self._driver.reset_caches()

    def stats(self) -> EngineStats:
        stats = self._driver.stats()
        return replace(stats, waiting=stats.waiting + self._requests.held)

    def close(self) -> None:
        try:
            self._driver.close()
            self._weights.transfer.close()
        finally:
            super().close()

    def _lacking(self) -> dict[Capability, str]:
        lacking = {Capability.BEAM_SEARCH: "", Capability.REASONING_BUDGET: ""}
        if self._driver.logprobs_mode != "sampled":
            lacking[Capability.SAMPLING_MASK] = 'load the engine with logprobs_mode="processed_logprobs"'
        if self._driver.config.speculative_config is not None:
            lacking |= speculation.LACKING
        if self._images is None:
            lacking[Capability.IMAGES] = "the engine's options allow no image"
        if self._loras is None:
            lacking[Capability.ADAPTERS] = "load the engine with enable_lora=True"
        if not self._driver.config.model_config.enable_sleep_mode:
            lacking[Capability.SLEEP] = (
                "it needs an accelerator and enable_sleep_mode, and may need expandable_segments off"
            )
        if not self._weights.can_be_read:
            lacking[Capability.WEIGHT_READ_BACK] = ""
        if self._checkpoint.is_quantised:
            lacking[Capability.WEIGHT_UPDATE] = "the checkpoint is quantised"
        ascend = self._driver.config.additional_config or {}
        is_fused = ascend.get("enable_fused_mc2", os.environ.get("VLLM_ASCEND_ENABLE_FUSED_MC2", "0") != "0")
        if is_fused and self._driver.config.model_config.is_moe:  # which keeps experts in the NZ format
            lacking[Capability.WEIGHT_UPDATE] = (
                "experts need enable_fused_mc2=0, and VLLM_ASCEND_ENABLE_FUSED_MC2 unset"
            )
        if ascend.get("weight_nz_mode"):
            lacking |= dict.fromkeys([Capability.WEIGHT_UPDATE, Capability.SLEEP], "they need weight_nz_mode=0")
        if self.colocated_group is not None:
            lacking |= dict.fromkeys([Capability.STREAMING, Capability.ABORT], "its ranks must run the same steps")
        return lacking
