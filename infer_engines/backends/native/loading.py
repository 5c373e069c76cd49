"""Starts the native backend, or the transformers backend for a model that cannot use paged attention."""

from dataclasses import replace

from infer_engines import checks, devices
from infer_engines.backends import local
from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.backends.native.attention.kv_cache import KVCache
from infer_engines.backends.native.backend import NativeBackend
from infer_engines.backends.native.deterministic.views import padded_shapes
from infer_engines.backends.native.fallback import FallbackBackend
from infer_engines.backends.native.graphs.runner import GraphRunner, StepLimits
from infer_engines.backends.native.speculation.backend import SpeculativeBackend
from infer_engines.backends.native.speculation.loading import DEFAULT_SPECULATIVE_TOKENS, DraftSource, load_draft
from infer_engines.backends.native.startup.kernel_selection import describe_kernels, select_kernels
from infer_engines.backends.native.startup.memory import size_cache
from infer_engines.backends.native.startup.self_test import inspect_model
from infer_engines.backends.native.startup.verdicts import NotNativeError
from infer_engines.backends.native.state.cache import StateCache
from infer_engines.backends.transformers.backend import DEFAULT_BATCH, TransformersBackend
from infer_engines.errors import InvalidRequestError, UnsupportedError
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
    draft_model: DraftSource | None = None,
    num_speculative_tokens: int | None = None,
    deterministic: bool = False,
) -> Backend:
    native_only = {"max_batch_tokens": max_batch_tokens, "kv_cache_bytes": kv_cache_bytes}
    for name, value in {"max_num_seqs": max_num_seqs, **native_only}.items():
        if value is not None:
            checks.integer(name, value, low=1)
    switches = {"kernels": kernels, "graphs": graphs, "pack_weights": pack_weights, "overlap": overlap}
    switches["deterministic"] = deterministic
    for name, value in switches.items():
        if value is not None:
            checks.flag(name, value)
    if num_speculative_tokens and draft_model is None:
        raise InvalidRequestError('num_speculative_tokens needs a draft_model, such as "self"')
    if deterministic and (kernels is False or pack_weights):
        other = "pack_weights=True" if pack_weights else "kernels=False"
        raise UnsupportedError(f"the native backend cannot use deterministic=True with {other}")
    model, info = load_model(request)
    try:
        shapes, layout = inspect_model(model, info)
    except NotNativeError as reason:
        for name, value in (native_only | {"draft_model": draft_model is not None} | switches).items():
            if value:
                raise UnsupportedError(f"the native backend cannot use {name}, because {info.name} {reason}") from None
        logger.warning("%s %s, so it runs through model.generate, which is slower.", info.name, str(reason))
        return TransformersBackend(model, info, max_num_seqs or DEFAULT_BATCH)

    max_num_seqs = max_num_seqs or DEFAULT_NUM_SEQS
    shapes = padded_shapes(shapes, model.device) if deterministic else shapes
    selection = select_kernels(model, info, shapes, layout, switches)
    # A mixer's prefill, and attention in plain PyTorch, can take much more memory a token than the budget allows for.
    is_lean = devices.is_cuda(model.device) and selection.attention and not layout
    tokens = DEFAULT_BATCH_TOKENS_ON_CUDA if is_lean else DEFAULT_BATCH_TOKENS
    max_batch_tokens = max_batch_tokens or max(tokens, max_num_seqs)  # each sequence decodes one
    draft = None if draft_model is None else load_draft(draft_model, request, model, info, selection, switches)
    layers = [*shapes, *draft.shapes] if draft else shapes
    budget, blocks = size_cache(request, model, info, layers, max_num_seqs, max_batch_tokens, kv_cache_bytes, layout)
    states = StateCache(layout, model.device, budget.states_for) if layout else None
    info = replace(info, max_model_len=budget.max_model_len)
    cache = KVCache(shapes, blocks, model.device, states, budget.windows.blocks_for)
    overlap = devices.is_cuda(model.device) if overlap is None else overlap
    parts = model, info, cache, budget, selection, StepLimits(max_num_seqs, max_batch_tokens, info.max_model_len)
    if draft is None:
        native = NativeBackend(*parts, overlap=overlap)
    else:
        most_drafts = num_speculative_tokens or DEFAULT_SPECULATIVE_TOKENS
        native = SpeculativeBackend(*parts, overlap=overlap, draft=draft, most_drafts=most_drafts)
    if graphs and isinstance(runner := native.worker.runner, GraphRunner) and runner.failure:
        native.close()
        raise UnsupportedError(f"the native backend cannot use graphs=True: {runner.failure}")
    fallback = TransformersBackend(model, info, min(max_num_seqs, DEFAULT_BATCH), is_native=True)
    return FallbackBackend(model, native, fallback, deterministic=deterministic)


def probe() -> str:
    return f"{local.probe()}. {describe_kernels()}"
