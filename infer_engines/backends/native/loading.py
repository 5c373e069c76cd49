"""Starts the native backend, or the transformers backend for a model that cannot use paged attention."""

from dataclasses import replace

from infer_engines import checks, devices
from infer_engines.backends import local
from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.backend import NativeBackend
from infer_engines.backends.native.fallback import FallbackBackend
from infer_engines.backends.native.graphs.runner import GraphRunner
from infer_engines.backends.native.startup.kernel_selection import describe_kernels, select_kernels
from infer_engines.backends.native.startup.memory import size_cache
from infer_engines.backends.native.startup.self_test import inspect_model
from infer_engines.backends.native.startup.verdicts import NotNativeError
from infer_engines.backends.native.state.cache import StateCache
from infer_engines.backends.transformers.backend import DEFAULT_BATCH, TransformersBackend
from infer_engines.errors import UnsupportedError
from infer_engines.logs import logger
from infer_engines.models.loading import load_model

DEFAULT_NUM_SEQS = 256
DEFAULT_BATCH_TOKENS = 1024
DEFAULT_BATCH_TOKENS_ON_CUDA = 8192


def load(
    request: ModelRequest,
    *,
    max_num_seqs: int | None = None,
    max_batch_tokens: int | None = None,
    kv_cache_bytes: int | None = None,
    kernels: bool | None = None,
    graphs: bool | None = None,
    pack_weights: bool | None = None,
    overlap: bool | None = None,
) -> Backend:
    native_only = {"max_batch_tokens": max_batch_tokens, "kv_cache_bytes": kv_cache_bytes}
    for name, value in {"max_num_seqs": max_num_seqs, **native_only}.items():
        if value is not None:
            checks.integer(name, value, low=1)
    switches = {"kernels": kernels, "graphs": graphs, "pack_weights": pack_weights, "overlap": overlap}
    for name, value in switches.items():
        if value is not None:
            checks.flag(name, value)
    model, info = load_model(request)
    try:
        shapes, layout = inspect_model(model, info)
    except NotNativeError as reason:
        for name, value in (native_only | switches).items():
            if value:
                raise UnsupportedError(f"the native backend cannot use {name}, because {info.name} {reason}") from None
        logger.warning("%s %s, so it runs through model.generate, which is slower.", info.name, str(reason))
        return TransformersBackend(model, info, max_num_seqs or DEFAULT_BATCH)

    max_num_seqs = max_num_seqs or DEFAULT_NUM_SEQS
    selection = select_kernels(model, info, shapes, layout, switches)
    # A mixer's prefill, and attention in plain PyTorch, can take much more memory a token than the budget allows for.
    is_lean = devices.is_cuda(model.device) and selection.attention and not layout
    tokens = DEFAULT_BATCH_TOKENS_ON_CUDA if is_lean else DEFAULT_BATCH_TOKENS
    max_batch_tokens = max_batch_tokens or max(tokens, max_num_seqs)  # each sequence decodes one
    budget, blocks = size_cache(request, model, info, shapes, max_num_seqs, max_batch_tokens, kv_cache_bytes, layout)
    states = StateCache(layout, model.device, budget.states_for) if layout else None
    info = replace(info, max_model_len=budget.max_model_len)
    cache = KVCache(shapes, blocks, model.device, states, budget.windows.blocks_for)
    overlap = devices.is_cuda(model.device) if overlap is None else overlap
    native = NativeBackend(model, info, cache, budget, selection, max_num_seqs, max_batch_tokens, overlap=overlap)
    if graphs and isinstance(runner := native.worker.runner, GraphRunner) and runner.failure:
        native.close()
        raise UnsupportedError(f"the native backend cannot use graphs=True: {runner.failure}")
    fallback = TransformersBackend(model, info, min(max_num_seqs, DEFAULT_BATCH), is_native=True)
    return FallbackBackend(model, native, fallback)


def probe() -> str:
    return f"{local.probe()}. {describe_kernels()}"
