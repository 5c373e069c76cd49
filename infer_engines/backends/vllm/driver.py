"""The calls into vLLM's engine, whose scheduler runs in this process so that it moves only when we step it."""

import contextlib
import gc
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from infer_engines import devices
from infer_engines.backends.vllm import process, worker
from infer_engines.errors import EngineError, UnsupportedError
from infer_engines.logs import logger
from infer_engines.protocol import EngineStats
from infer_engines.requests import LogprobsMode

_IN_PROCESS = ("uni", "external_launcher")


class Driver:
    loads_in_place = False  # otherwise a reload must be started and finished, and repacks each layer

    def __init__(self, arguments: dict[str, Any], device: torch.device) -> None:
        self.device = device
        self.config = self._configure(arguments)
        self.executor_name = self.config.parallel_config.distributed_executor_backend
        self.is_in_process = self.executor_name in _IN_PROCESS
        if self.is_in_process and self._would_compile_transformers_classes():
            self.config = self._configure(arguments | {"enforce_eager": True})
        self._check_placement()
        # Weights are written from the caller's thread.
        self._lock = process.lock if self.is_in_process else threading.RLock()
        self._crash: BaseException | None = None
        self._asleep: set[str] = set()
        self._drafts = Counter[str]()  # by the fields of `EngineStats`
        with self._lock, contextlib.ExitStack() as cleanup:
            if self.is_in_process:
                process.groups.acquire()
                cleanup.callback(process.groups.release)
            self._engine = self._start()
            # It may have moved to a stream of its own, and later waits only for that one.
            self._stream = devices.current_stream(device) if self.is_in_process else None
            if self.is_in_process:
                process.unshare_rotary()
            else:
                self.on_workers(worker.ignore_ctrl_c)
            self._cleanup = cleanup.pop_all()

    @property
    def logprobs_mode(self) -> LogprobsMode:
        return "raw" if self.config.model_config.logprobs_mode == "raw_logprobs" else "sampled"

    @property
    def colocated_group(self) -> Any:
        from vllm.distributed.parallel_state import get_tp_group

        is_split = self.executor_name == "external_launcher" and self.config.parallel_config.tensor_parallel_size > 1
        return get_tp_group().cpu_group if is_split else None

    @property
    def image_processor(self) -> Any:
        """None for a text model, or where the options allow no image."""
        if (media := self.config.model_config.multimodal_config) is None or not media.get_limit_per_prompt("image"):
            return None
        return self._engine.renderer.mm_processor

    def check_alive(self) -> None:
        if self._crash is not None:
            raise EngineError(f"vLLM has failed, so load a new engine: {self._crash!r}") from self._crash
        if (engine := self._engine) is not None and getattr(engine.model_executor, "is_failed", False):
            raise EngineError("a worker process of vLLM has died, so load a new engine")

    def add(self, request_id: str, prompt: dict[str, Any], settings: dict[str, Any], lora: Any) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if grammar := settings.get("structured_outputs"):
            from vllm.sampling_params import StructuredOutputsParams

            settings = settings | {"structured_outputs": StructuredOutputsParams(**grammar)}
        params = SamplingParams(**settings, detokenize=False, output_kind=RequestOutputKind.DELTA)
        with self._lock, self._using() as engine:
            if self.colocated_group is not None:
                self._synchronize()  # a trainer's collective that is still running can deadlock with vLLM's
            engine.add_request(request_id, prompt, params, lora_request=lora)

    def allow_logprobs(self, count: int) -> None:
        """vLLM checks each request against this limit, and sizes nothing by it once it has started."""
        self.config.model_config.max_logprobs = count

    def step(self) -> list[Any]:
        with self._lock, self._using() as engine:
            try:
                return list(engine.step())
            except BaseException as error:  # the prefix cache may now list blocks that were never computed
                self._crash = error
                raise

    def abort(self, request_ids: list[str]) -> None:
        with self._lock, self._using() as engine:
            engine.abort_request(request_ids)

    def reset_caches(self) -> None:
        """Requests under way are preempted, and so read their tokens again with the current weights."""
        with self._lock, self._using() as engine:
            self._drain_aborted()
            if not engine.reset_prefix_cache(reset_running_requests=True):
                raise EngineError("vLLM did not reset its prefix cache")
            engine.reset_encoder_cache()
            if self._scheduler.encoder_cache_manager.cached:
                raise EngineError("vLLM did not reset its encoder cache")

    def forget_loras(self) -> None:
        """vLLM reads each from its folder again when a request needs it."""
        if self.config.lora_config is not None:
            with self._lock, self._using() as engine:
                for lora_id in engine.list_loras():
                    engine.remove_lora(lora_id)
                self.on_workers(worker.forget_lora_slots)

    def stats(self) -> EngineStats:
        with self._lock, self._using():
            self._drain_aborted()
            running, waiting = self._scheduler.get_request_counts()
            pool = self._scheduler.kv_cache_manager.block_pool
            total = pool.num_gpu_blocks - 1  # one stands for no block
            return EngineStats(running, waiting, total - pool.get_num_free_blocks(), total, **self._drafts)

    def sleep(self, level: int) -> None:
        if "weights" in self._asleep:
            return
        with self._lock, self._using() as engine:
            self.wake_up()  # not every release can put the weights alone back to sleep
            self._drain_aborted()
            engine.sleep(level)
            self._asleep = {"weights", "kv_cache"}

    def wake_up(self, *, weights_only: bool = False) -> None:
        if tags := self._asleep & {"weights"} if weights_only else self._asleep:
            with self._lock, self._using() as engine:
                devices.empty_cache(self.device)  # what the trainer's allocator holds
                engine.wake_up(sorted(tags))
                self._asleep = self._asleep - tags

    def on_workers(self, function: Callable[..., Any], *arguments: Any) -> list[Any]:
        """`function(worker, *arguments)` on each."""
        with self._lock, self._using() as engine:
            self._synchronize()
            replies = engine.model_executor.collective_rpc(worker.guarded, args=(function, *arguments))
            self._synchronize()
            return worker.results(replies)

    def on_workers_during(self, own_half: Callable[[], Any], function: Callable[..., Any], *arguments: Any) -> Any:
        """As `on_workers`, for worker processes, but returns the result of this process's half of a collective."""
        with self._lock, self._using() as engine:
            replies = engine.model_executor.collective_rpc(worker.guarded, args=(function, *arguments), non_block=True)
            result = own_half()
            worker.results(replies.result())
            return result

    def close(self) -> None:
        with self._lock, self._cleanup, devices.activate(self.device):
            self._stop()
            self._engine = None
        gc.collect()
        devices.empty_cache(self.device)

    def _configure(self, arguments: dict[str, Any]) -> Any:
        from vllm import EngineArgs
        from vllm.usage.usage_lib import UsageContext

        return EngineArgs(**arguments).create_engine_config(UsageContext.LLM_CLASS)

    def _would_compile_transformers_classes(self) -> bool:
        """To do that, vLLM changes them in ways that break a trainer's model, so we change them back."""
        model = self.config.model_config
        if model.enforce_eager or not getattr(model, "using_transformers_backend", bool)():
            return False
        logger.warning(
            "vLLM runs this model with transformers' code, and so with enforce_eager=True in your process. "
            'distributed_executor_backend="mp" is faster.'
        )
        return True

    def _check_placement(self) -> None:
        parallel, index = self.config.parallel_config, self.device.index
        if self.executor_name == "external_launcher":
            if process.has_engine():
                raise UnsupportedError("under torchrun a rank has one vllm engine at a time: close the other first")
            if parallel.pipeline_parallel_size > 1:
                raise UnsupportedError("under torchrun the vllm backend cannot take pipeline_parallel_size")
            if index not in (None, process.local_rank()):
                raise UnsupportedError(f"under torchrun vLLM runs on device LOCAL_RANK, so not on {self.device}")
        elif self.is_in_process:
            self.config.device_config.device = self.device
        elif index and not getattr(parallel, "assigned_physical_gpu_ids", None):
            raise UnsupportedError(
                f"vLLM's worker processes start from the first visible device, so not from {self.device}: "
                "choose theirs with device_ids=, or with the variable for visible devices"
            )

    def _start(self) -> Any:
        from vllm.v1.engine.llm_engine import LLMEngine
        from vllm.v1.executor.abstract import Executor

        engine = LLMEngine(self.config, Executor.get_class(self.config), log_stats=False)
        # Or min_tokens would hold back the checkpoint's EOS ids even where they are not stop ids.
        engine.input_processor.generation_config_fields = {}
        engine.renderer.get_eos_token_id = lambda: None
        scheduler = engine.engine_core.engine_core.scheduler
        scheduler.make_spec_decoding_stats = partial(_count_drafts, self._drafts)
        return engine

    def _stop(self) -> None:
        """vLLM's own shutdown would also destroy the default process group, which may be a trainer's."""
        if finalizer := getattr(self._engine.engine_core, "_finalizer", None):
            finalizer.detach()
        self._engine.model_executor.shutdown()
        self._scheduler.shutdown()

    def _drain_aborted(self) -> None:
        """Aborted requests leave the workers, and free their blocks, only with further steps."""
        core = self._engine.engine_core.engine_core
        while not self._engine.has_unfinished_requests() and (core.batch_queue or self._scheduler.has_requests()):
            if self._asleep:
                return
            self.step()

    def _synchronize(self) -> None:
        if self.is_in_process:
            devices.synchronize(self.device)

    @property
    def _scheduler(self) -> Any:
        return self._engine.engine_core.engine_core.scheduler

    @contextlib.contextmanager
    def _using(self) -> Iterator[Any]:
        """The caller takes the lock itself, since Ctrl-C can skip the exit of a context that is written in Python."""
        with devices.activate(self.device), devices.on_stream(self.device, self._stream):
            if self._engine is None:
                raise EngineError("the engine is closed")
            self.check_alive()
            yield self._engine


def _count_drafts(counts: Counter[str], *_: Any, num_draft_tokens: int, num_accepted_tokens: int, **__: Any) -> None:
    """The scheduler's own method counts only if all of vLLM's statistics are on, which costs time in each step."""
    counts.update(draft_tokens=num_draft_tokens, accepted_tokens=num_accepted_tokens)
