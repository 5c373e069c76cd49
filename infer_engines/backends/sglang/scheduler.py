"""What we add to each of SGLang's scheduler processes."""

import contextlib
import gc
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from infer_engines.backends.base import ModelInfo
from infer_engines.backends.sglang.sampler_hook import SamplerHook
from infer_engines.patching import patches

STATE_METHOD = "swiftlite_state"


def run(info: ModelInfo, last_error: Path, *arguments: Any, **keywords: Any) -> None:
    from sglang.srt.distributed.communication_op import control_request_all_gather_object
    from sglang.srt.managers import scheduler
    from sglang.srt.managers.io_struct import RpcReqOutput

    class Scheduler(scheduler.Scheduler):  # type: ignore[misc]
        preemptions = 0

        @_noting_errors(last_error)
        def __init__(self, *arguments: Any, **keywords: Any) -> None:
            super().__init__(*arguments, **keywords)

        @_noting_errors(last_error)
        def run_event_loop(self) -> None:
            self.never_loaded = sorted(set.intersection(*control_request_all_gather_object(unread)))
            SamplerHook(self.tp_worker, info, deterministic=self.server_args.enable_deterministic_inference)
            gc.freeze()  # or a collection, as at a flush, takes half a second
            super().run_event_loop()

        def update_running_batch(self, batch: Any) -> Any:
            counts = [(request, request.retraction_count) for request in batch.reqs]
            batch = super().update_running_batch(batch)
            self.preemptions += sum(request.retraction_count - before for request, before in counts)
            return batch

        def handle_rpc_request(self, request: Any) -> Any:
            if request.method != STATE_METHOD:
                return super().handle_rpc_request(request)
            return RpcReqOutput(success=True, message=json.dumps(_state(self)))

    unread = _watch_first_load()
    patches.apply("sglang")
    scheduler.Scheduler = Scheduler
    scheduler.run_scheduler_process(*arguments, **keywords)


@contextlib.contextmanager
def _noting_errors(file: Path) -> Iterator[None]:
    """SGLang only logs a scheduler's exception, and then suggests that memory ran out."""
    try:
        yield
    except Exception as error:
        if not file.exists():  # the other ranks fail later, for want of the first
            file.write_text(f"{type(error).__name__}: {error}")
        raise


def _state(scheduler: Any) -> dict[str, Any]:
    from sglang.srt.layers.radix_attention import RadixAttention

    modules, page = [*scheduler.tp_worker.model_runner.model.modules()], scheduler.page_size
    earlier_tokens = {module.sliding_window_size or 0 for module in modules if isinstance(module, RadixAttention)}
    return {
        "windows": [count + 1 for count in earlier_tokens if count > 0],
        "max_input_tokens": scheduler.max_req_input_len,
        "page_size": page,
        "max_num_seqs": scheduler.max_running_requests,
        "running": sum(not request.finished() for request in scheduler.running_batch.reqs),
        "pages_used": scheduler.pool_stats_observer.get_pool_stats().full_num_used // page,
        "pages": scheduler.max_total_num_tokens // page,
        "preemptions": scheduler.preemptions,
        "never_loaded": scheduler.never_loaded,
        "is_packed": any(getattr(module, "use_intel_amx_backend", False) for module in modules),
    }


def _watch_first_load() -> set[str]:
    """A set that will have the names of the checkpoint's tensors which this rank skipped."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    upstream, unread = DefaultModelLoader.load_weights_only, set[str]()

    def load(model: Any, *arguments: Any, **keywords: Any) -> Any:
        DefaultModelLoader.load_weights_only = staticmethod(upstream)
        is_plain = getattr(model, "quant_config", None) is None
        with patches.sglang.tracking_loads(model, unread) if is_plain else contextlib.nullcontext():
            return upstream(model, *arguments, **keywords)

    DefaultModelLoader.load_weights_only = staticmethod(load)
    return unread
