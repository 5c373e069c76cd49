"""The calls into the V0 engine of vLLM 0.7.3, whose one worker is in this process."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.backends.vllm import legacy_worker
from infer_engines.backends.vllm.driver import Driver
from infer_engines.backends.vllm.legacy_arguments import refusal
from infer_engines.errors import EngineError
from infer_engines.protocol import EngineStats
from infer_engines.requests import LogprobsMode


class LegacyDriver(Driver):
    def __init__(self, arguments: dict[str, Any], device: torch.device) -> None:
        if device.type not in ("cuda", "cpu"):
            raise refusal(f"device={device}: a recent release can")
        super().__init__(arguments, device)

    @property
    def logprobs_mode(self) -> LogprobsMode:
        return "sampled"

    @property
    def image_processor(self) -> None:
        return None

    def add(self, request_id: str, prompt: dict[str, Any], settings: dict[str, Any], lora: Any) -> None:
        if bias := settings.get("logit_bias"):  # vLLM's own needs a tokenizer
            settings = settings | {"logit_bias": None, "logits_processors": [_adding(bias)]}
        with self._using():
            super().add(request_id, prompt, settings, lora)
            if "prompt_logprobs" in settings:  # vLLM computes none for the part of a prompt that is in its cache
                sequence = self._scheduler.waiting[-1].first_seq
                salt = hash(("uncached", sequence.seq_id))
                sequence.extra_hash = lambda: salt

    def reset_caches(self) -> None:
        """It has no cache of encoder outputs, and resets its prefix cache only while no request holds a block."""
        with self._using() as engine:
            scheduler = self._scheduler
            while scheduler.running:
                group = scheduler.running.pop()
                scheduler._preempt_by_recompute(group)
                scheduler.waiting.appendleft(group)
            for group in scheduler.waiting:
                scheduler.free_seq(group.first_seq)  # which drops its count of cache hits
            if not engine.reset_prefix_cache():
                raise EngineError("vLLM did not reset its prefix cache")

    def stats(self) -> EngineStats:
        with self._using():
            scheduler, total = self._scheduler, self.config.cache_config.num_gpu_blocks
            used = total - scheduler.block_manager.get_num_free_gpu_blocks()
            return EngineStats(len(scheduler.running), len(scheduler.waiting), used, total)

    def sleep(self, level: int) -> None:
        if self._asleep:
            return
        with self._using() as engine:
            self.reset_caches()
            if level == 2:
                self.on_workers(legacy_worker.save_constants)
            engine.sleep(level)
            self._asleep = {"weights", "kv_cache"}

    def wake_up(self, *, weights_only: bool = False) -> None:
        """It cannot wake the weights alone."""
        if self._asleep:
            with self._using() as engine:
                devices.empty_cache(self.device)
                engine.wake_up()
                self._asleep = set()
                self.on_workers(legacy_worker.restore_constants)

    def _configure(self, arguments: dict[str, Any]) -> Any:
        config = super()._configure(arguments)
        parallel, executor = config.parallel_config, arguments["distributed_executor_backend"]
        if executor == "external_launcher" and parallel.worker_cls == "vllm.worker.cpu_worker.CPUWorker":
            raise refusal("torchrun on a CPU")
        if self.device.type == "cpu" and config.lora_config:
            if config.cache_config.enable_prefix_caching:
                raise refusal("enable_lora with enable_prefix_caching on a CPU")  # the first cache hit would crash it
            config.lora_config.max_loras += 1  # for `keep_last_lora_slot_empty`
            config.lora_config.max_cpu_loras += 1
        if config.model_config.dtype != devices.parse_dtype(arguments["dtype"]):
            raise refusal(f"dtype={arguments['dtype']} with these options: it would use {config.model_config.dtype}")
        parallel.distributed_executor_backend = executor  # on a CPU vLLM calls every one "mp"
        return config

    def _start(self) -> Any:
        from vllm.engine.llm_engine import LLMEngine

        engine = LLMEngine(self.config, LLMEngine._get_executor_cls(self.config), log_stats=False)
        # Or min_tokens would hold back the checkpoint's EOS ids even where they are not stop ids.
        engine.generation_config_fields = {}
        engine.input_preprocessor.get_eos_token_id = lambda *_: None  # vLLM's gives the same, with a warning each time
        if self.device.type == "cpu" and self.config.lora_config:
            engine.model_executor.collective_rpc(legacy_worker.keep_last_lora_slot_empty)
        return engine

    def _stop(self) -> None:
        self._engine.model_executor.shutdown()

    @property
    def _scheduler(self) -> Any:
        return self._engine.scheduler[0]


def _adding(bias: dict[int, float]) -> Callable[[list[int], Tensor], Tensor]:
    def process_logits(_: list[int], logits: Tensor) -> Tensor:
        logits[list(bias)] += logits.new_tensor(list(bias.values()))
        return logits

    return process_logits
