"""The backend on the V0 engine of vLLM 0.7.3, whose one worker is in this process."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from infer_engines import devices
from infer_engines.backends.base import GenerateJob, Job
from infer_engines.backends.external.settings import why_modes_differ
from infer_engines.backends.vllm.backend import VllmBackend
from infer_engines.backends.vllm.driver import Driver
from infer_engines.errors import EngineError, UnsupportedError
from infer_engines.protocol import Capability, EngineStats
from infer_engines.requests import LogprobsMode
from infer_engines.weights.sharding import in_process_group

# Prefix caching is left off, as that release has it: it rules out sliding windows, and on a CPU needs IPEX.
_RECENT_DEFAULTS = ("logprobs_mode", "kv_cache_memory_bytes", "enable_prefix_caching")
# With other values a step would not run the model once, in this process, and return all that it has sampled.
_ONLY = {
    "disable_async_output_proc": (True,),
    "distributed_executor_backend": (None, "uni", "external_launcher"),
    "num_scheduler_steps": (1,),
    "pipeline_parallel_size": (1,),
    "preemption_mode": (None, "recompute"),
    "scheduler_cls": ("vllm.core.scheduler.Scheduler",),
    "speculative_model": (None,),
}
_REFUSED_VARIABLES = {
    "VLLM_USE_V1": "its V1 engine cannot be stepped as recent ones are",
    "VLLM_USE_FLASHINFER_SAMPLER": "that sampler ignores seeds",
}
_MAX_REPETITION_PENALTY = 2
_saved: WeakKeyDictionary[nn.Module, list[tuple[Tensor, Tensor]]] = WeakKeyDictionary()


def refusal(what: str) -> UnsupportedError:
    return UnsupportedError(f"the vllm backend on vLLM 0.7.3 cannot take {what}")


def check_options(options: dict[str, Any]) -> None:
    if "logprobs_mode" in options:
        raise refusal("logprobs_mode as an engine option: that release always reports sampled logprobs")
    for name, allowed in _ONLY.items():
        if name in options and options[name] not in allowed:
            raise refusal(f"{name}={options[name]!r}")
    for variable, reason in _REFUSED_VARIABLES.items():
        if os.environ.get(variable, "0") != "0":
            raise refusal(f"{variable}: {reason}")


def engine_arguments(arguments: dict[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    """This release's engine arguments, from a recent one's. `options` are those of `arguments` that the caller gave."""
    arguments = {name: value for name, value in arguments.items() if name in options or name not in _RECENT_DEFAULTS}
    if arguments.get("enable_sleep_mode") and "enable_sleep_mode" not in options:
        arguments["enable_sleep_mode"] = _is_memory_pool_free()
    return arguments | {
        "disable_async_output_proc": True,
        "distributed_executor_backend": _executor(arguments),
        "generation_config": None,
        "max_model_len": None if arguments["max_model_len"] == -1 else arguments["max_model_len"],
    }


def _executor(arguments: dict[str, Any]) -> str:
    workers = arguments.get("tensor_parallel_size", 1)
    if arguments.get("distributed_executor_backend") != "external_launcher":
        if workers > 1:
            raise refusal(
                "tensor_parallel_size without torchrun: its worker processes would take over "
                "this process's default process group"
            )
        return "uni"
    if not in_process_group() and workers != int(os.environ.get("WORLD_SIZE", "1")):
        raise refusal("a tensor_parallel_size below torchrun's ranks before torch.distributed is initialised")
    return "external_launcher"


def _is_memory_pool_free() -> bool:
    """A process has one, and it serves one engine."""
    from vllm.device_allocator.cumem import CuMemAllocator

    return CuMemAllocator.instance is None or not CuMemAllocator.instance.get_current_usage()


class LegacyDriver(Driver):
    loads_in_place = True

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
        with self._lock, self._using():
            super().add(request_id, prompt, settings, lora)
            if "prompt_logprobs" in settings:  # vLLM computes none for the part of a prompt that is in its cache
                sequence = self._scheduler.waiting[-1].first_seq
                salt = hash(("uncached", sequence.seq_id))
                sequence.extra_hash = lambda: salt

    def reset_caches(self) -> None:
        """It has no cache of encoder outputs, and resets its prefix cache only while no request holds a block."""
        with self._lock, self._using() as engine:
            scheduler = self._scheduler
            while scheduler.running:
                group = scheduler.running.pop()
                scheduler._preempt_by_recompute(group)  # noqa: SLF001
                scheduler.waiting.appendleft(group)
            for group in scheduler.waiting:
                scheduler.free_seq(group.first_seq)  # which drops its count of cache hits
            if not engine.reset_prefix_cache():
                raise EngineError("vLLM did not reset its prefix cache")

    def stats(self) -> EngineStats:
        with self._lock, self._using():
            scheduler, total = self._scheduler, self.config.cache_config.num_gpu_blocks
            used = total - scheduler.block_manager.get_num_free_gpu_blocks()
            return EngineStats(len(scheduler.running), len(scheduler.waiting), used, total)

    def sleep(self, level: int) -> None:
        if self._asleep:
            return
        with self._lock, self._using() as engine:
            self.reset_caches()
            if level == 2:
                self.on_workers(save_constants)
            engine.sleep(level)
            self._asleep = {"weights", "kv_cache"}

    def wake_up(self, *, weights_only: bool = False) -> None:
        """It cannot wake the weights alone."""
        if self._asleep:
            with self._lock, self._using() as engine:
                devices.empty_cache(self.device)
                engine.wake_up()
                self._asleep = set()
                self.on_workers(restore_constants)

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

        engine = LLMEngine(self.config, LLMEngine._get_executor_cls(self.config), log_stats=False)  # noqa: SLF001
        # Or min_tokens would hold back the checkpoint's EOS ids even where they are not stop ids.
        engine.generation_config_fields = {}
        engine.input_preprocessor.get_eos_token_id = lambda *_: None  # vLLM's gives the same, with a warning each time
        if self.device.type == "cpu" and self.config.lora_config:
            engine.model_executor.collective_rpc(keep_last_lora_slot_empty)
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


class LegacyBackend(VllmBackend):
    def check(self, job: Job) -> None:
        if isinstance(job, GenerateJob):
            if job.decoding.repetition_penalty > _MAX_REPETITION_PENALTY:
                raise refusal(f"a repetition_penalty above {_MAX_REPETITION_PENALTY}")
            if setting := why_modes_differ(job, "sampled"):
                mode = job.decoding.logprobs_mode
                raise refusal(f"logprobs_mode={mode!r} with {setting}: ask for logprobs_mode='sampled'")
        super().check(job)

    def _lacking(self) -> dict[Capability, str]:
        lacking, model = super()._lacking(), self._driver.config.model_config
        lacking |= dict.fromkeys([Capability.IMAGES, Capability.CONSTRAINTS], "they need a later vLLM than 0.7.3")
        repacked = {
            "quantised weights": model.quantization is not None,
            "latent attention, unless VLLM_MLA_DISABLE=1": model.use_mla,
            "experts on a CPU": any(self._driver.on_workers(has_packed_experts)),
        }
        for what in filter(repacked.get, repacked):
            lacking[Capability.WEIGHT_UPDATE] = f"vLLM 0.7.3 repacks {what}, and only as it starts"
        return lacking


# These run inside the worker, and take it first.


def save_constants(worker: Any) -> None:
    """Sleep level 2 discards all that the model allocated, also what no update brings back, such as rotary tables."""
    model = worker.get_model()
    owners = [*model.modules(), *(layer.impl for layer in model.modules() if hasattr(layer, "impl"))]
    values = [value for owner in owners for value in vars(owner).values()]
    values += [slots for value in values if isinstance(value, tuple) for slots in value]  # LoRA's
    attributes = [value for value in values if isinstance(value, Tensor)]
    _saved[model] = [(tensor, tensor.to("cpu", copy=True)) for tensor in {*model.buffers(), *attributes}]


def restore_constants(worker: Any) -> None:
    for tensor, saved in _saved.pop(worker.get_model(), ()):
        tensor.data.copy_(saved)


def keep_last_lora_slot_empty(worker: Any) -> None:
    """A token with no adapter has the slot -1, which the CPU's operators take for the last one."""
    manager = worker.model_runner.lora_manager._adapter_manager  # noqa: SLF001
    manager.lora_config.max_loras -= 1  # the scheduler's too
    manager._active_adapters.capacity -= 1  # noqa: SLF001


def has_packed_experts(worker: Any) -> bool:
    return any(hasattr(layer, "ipex_fusion") for layer in worker.get_model().modules())
