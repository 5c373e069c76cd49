"""Patches to vLLM."""

import functools
import random
from collections.abc import Callable, Iterable
from typing import Any

from .patch import Patch
from .vllm_cpu import is_cpu_build


def _forgetting_finished_children(from_seq_group: Any) -> Any:
    """vLLM splits a request for n samples into n children, and keeps a map from each child's id to their group."""

    @functools.wraps(from_seq_group.__func__)
    def wrapper(cls: type, seq_group: Any, use_cache: bool, seq_id_to_seq_group: dict[str, Any]) -> Any:
        output = from_seq_group.__func__(cls, seq_group, use_cache, seq_id_to_seq_group)
        if seq_group.is_finished():
            seq_id_to_seq_group.pop(seq_group.request_id, None)
        return output

    return classmethod(wrapper)


def _aborting_children(abort_request: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(abort_request)
    def wrapper(engine: Any, request_id: str | Iterable[str]) -> None:
        ids = {request_id} if isinstance(request_id, str) else set(request_id)
        children = {child for child, group in engine.seq_id_to_seq_group.items() if group.group_id in ids}
        abort_request(engine, ids | children)
        for child in children:
            del engine.seq_id_to_seq_group[child]

    return wrapper


def _starting_afresh(preempt_by_recompute: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(preempt_by_recompute)
    def wrapper(scheduler: Any, seq_group: Any) -> None:
        preempt_by_recompute(scheduler, seq_group)
        seq_group.prompt_logprobs = None  # vLLM would append them to those that it has
        params, generated = seq_group.sampling_params, seq_group.first_seq.get_output_len()
        if generated and params.seed is not None:  # it seeds the request again, which would repeat its first noise
            params.seed = random.Random(f"{params.seed} {generated}").getrandbits(63)

    return wrapper


def _forgetting_cache_hits(free_seq: Callable[..., None]) -> Callable[..., None]:
    """vLLM counts them once, while a request waits, and drops the count only with the request's blocks."""

    @functools.wraps(free_seq)
    def wrapper(scheduler: Any, seq: Any) -> None:
        free_seq(scheduler, seq)
        tracker = getattr(scheduler.block_manager, "_computed_blocks_tracker", None)  # a pooling model has none
        if tracker and seq.seq_id in tracker._seq_id_to_num_tokens_computed:
            tracker.remove_seq(seq.seq_id)

    return wrapper


def _reporting_cache_hits(allocate_and_set_running: Callable[..., None]) -> Callable[..., None]:
    """Only the GPU's runner reports them."""

    @functools.wraps(allocate_and_set_running)
    def wrapper(scheduler: Any, seq_group: Any) -> None:
        sequence = seq_group.first_seq
        hits = scheduler.block_manager.get_num_cached_tokens(sequence)
        sequence.data.update_num_cached_tokens(min(hits, sequence.get_prompt_len() - 1))
        allocate_and_set_running(scheduler, seq_group)

    return wrapper


def _keeping_the_device(set_up: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(set_up)
    def wrapper(*arguments: Any, **options: Any) -> None:
        import torch

        device = torch.cuda.current_device()
        try:
            set_up(*arguments, **options)
        finally:
            torch.cuda.set_device(device)

    return wrapper


def _why_no_cuda() -> str | None:
    """The other platforms change torch and vLLM before they import the GPU worker, so we must not import it first."""
    import torch

    if is_cpu_build():
        return "vLLM runs on the CPU here"
    return None if torch.cuda.device_count() else "there is no CUDA device"  # is_available() would rule out a fork


_SCHEDULER = "vllm.core.scheduler:Scheduler"

PATCHES = (
    Patch(
        name="vllm-parallel-samples",
        package="vllm",
        versions=">=0.7.3,<0.7.4",
        reason="a finished request with n > 1 stays in memory for ever, and an aborted one keeps generating",
        wraps={
            "vllm.outputs:RequestOutput.from_seq_group": _forgetting_finished_children,
            "vllm.engine.llm_engine:LLMEngine.abort_request": _aborting_children,
        },
    ),
    Patch(
        name="vllm-preemption",
        package="vllm",
        versions=">=0.7.3,<0.7.4",
        reason="a preempted request with a seed repeats its first noise, and its prompt's logprobs come twice",
        wraps={f"{_SCHEDULER}._preempt_by_recompute": _starting_afresh},
    ),
    Patch(
        name="vllm-cache-hits",
        package="vllm",
        versions=">=0.7.3,<0.7.4",
        reason="a request that never ran keeps its count of prefix cache hits, and on a CPU none reports its hits",
        wraps={
            f"{_SCHEDULER}.free_seq": _forgetting_cache_hits,
            f"{_SCHEDULER}._allocate_and_set_running": _reporting_cache_hits,
        },
    ),
    Patch(
        name="vllm-current-device",
        package="vllm",
        versions=">=0.8",
        reason="a worker's distributed set-up can leave another GPU current, where Triton then launches its kernels",
        wraps={"vllm.v1.worker.gpu_worker:init_worker_distributed_environment": _keeping_the_device},
        unless=_why_no_cuda,
    ),
)
