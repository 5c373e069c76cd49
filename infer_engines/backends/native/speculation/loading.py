"""Loads the `draft_model`, or says why it cannot draft for this model."""

import os
from collections.abc import Mapping
from dataclasses import replace

from torch import nn

from infer_engines.backends.base import ModelInfo, ModelRequest
from infer_engines.backends.native.speculation.drafts import Draft, SelfDraft, SmallDraft
from infer_engines.backends.native.startup.kernel_selection import KernelSelection, select_kernels
from infer_engines.backends.native.startup.self_test import inspect_model
from infer_engines.backends.native.startup.verdicts import NotNativeError
from infer_engines.backends.native.window import FULL
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.models.loading import language_model, load_model, load_tokenizer, place_of
from infer_engines.models.local import LocalModel

DraftSource = str | os.PathLike[str] | nn.Module

DEFAULT_SPECULATIVE_TOKENS = 7  # with the token before them, they fill a graph's 8 rows
HAS_STATE = "has recurrent or sparse layers, whose state cannot be rolled back"


def load_draft(
    source: DraftSource,
    request: ModelRequest,
    model: LocalModel,
    info: ModelInfo,
    kernels: KernelSelection,
    switches: Mapping[str, bool | None],
) -> Draft:
    if kernels.states:
        raise UnsupportedError(f"the native backend cannot use draft_model, because {info.name} {HAS_STATE}")
    if source == "self":
        return SelfDraft(model, kernels)
    small, own = _load_small(source, request, model, info)
    own = replace(own, max_model_len=min(own.max_model_len, info.max_model_len))
    try:
        shapes, states = inspect_model(small, own)
        if states:
            raise NotNativeError(HAS_STATE)
    except NotNativeError as reason:
        raise UnsupportedError(f"the native backend cannot use the draft_model {own.name}, which {reason}") from None
    selection = select_kernels(small, own, shapes, None, {**switches, "pack_weights": False, "deterministic": False})
    # Its layers with a window keep all their keys, since the model may have no table for such layers.
    full = tuple(replace(shape, window=FULL) for shape in shapes)
    return SmallDraft(small, selection, full, own.max_model_len, info.vocab_size)


def _load_small(
    source: DraftSource, request: ModelRequest, model: LocalModel, info: ModelInfo
) -> tuple[LocalModel, ModelInfo]:
    """Always a copy, on the model's device and in its dtype."""
    request = ModelRequest(source, None, model.dtype, model.device, None, False, request.trust_remote_code, True)
    place = language_model(source).name_or_path if isinstance(source, nn.Module) else place_of(source)
    try:
        tokenizer = load_tokenizer(request, [place])
    except InvalidRequestError:  # it comes without one
        tokenizer = info.tokenizer
    ours, theirs = info.tokenizer.get_vocab().items(), tokenizer.get_vocab().items()
    if not (theirs <= ours or ours <= theirs):  # either may have added some
        raise InvalidRequestError(f"the draft_model {place!r} has another tokenizer than {info.name}")
    return load_model(replace(request, tokenizer=tokenizer))
