"""From the arguments of `load_engine` to a model that another library can open."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from infer_engines import devices
from infer_engines.backends.base import ModelInfo, ModelRequest
from infer_engines.errors import UnsupportedError
from infer_engines.models import loading
from infer_engines.models.heads import check_head
from infer_engines.models.info import describe
from infer_engines.models.processors import load_processor
from infer_engines.weights.adapter_config import TOKENIZER_FILES
from infer_engines.weights.checkpoints import adapter_base, saved_rank, trained_config
from infer_engines.weights.layout import Layout
from infer_engines.weights.modules import main_dtype
from infer_engines.weights.peft_layers import active_rank, layer_replication
from infer_engines.weights.sources import Source
from infer_engines.weights.trees import skeleton_of


@dataclass
class Checkpoint:
    place: str  # a hub id or a folder
    has_weights: bool  # if not, as for a live module, the folder has only the config and the tokenizer
    first_update: nn.Module | str | None  # what the engine must be sent before it has the model that was asked for
    device: torch.device
    dtype: torch.dtype
    info: ModelInfo
    is_context_asked_for: bool  # otherwise a backend may cut it
    layout: Layout
    scratch: tempfile.TemporaryDirectory[str]  # the backend's, until it closes

    @property
    def config(self) -> Any:
        return self.layout.skeleton.config

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    @property
    def is_quantised(self) -> bool:
        return getattr(self.config, "quantization_config", None) is not None

    @property
    def lora_rank(self) -> int:
        """The highest of the PEFT model or checkpoint that was asked for, or 0."""
        if isinstance(self.first_update, str):
            return saved_rank(self.first_update)
        return 0 if self.first_update is None else max(map(active_rank, self.first_update.modules()))

    def save_without_weights(self) -> str:
        """The config and the tokenizer, in a folder that lasts as long as the engine."""
        config = copy.deepcopy(self.config)
        config.architectures = [type(self.layout.skeleton).__name__]
        config.save_pretrained(self.scratch.name)
        if vision := self.info.vision:
            vision.processor.save_pretrained(self.scratch.name)
        self.info.tokenizer.save_pretrained(self.scratch.name)
        return self.scratch.name


@contextlib.contextmanager
def open_checkpoint(request: ModelRequest, backend: str) -> Iterator[Checkpoint]:
    """Start the engine inside the block: if that fails, the other ranks of a sharded module hear of it."""
    if request.share_weights:
        raise UnsupportedError(f"the {backend} backend keeps its own weights, so it refuses share_weights=True")
    scratch = tempfile.TemporaryDirectory(prefix="swiftlite-")
    try:
        if isinstance(request.model, nn.Module):
            with Source(request.model):
                yield _of_module(request.model, request, scratch)
        else:
            yield _of_saved(loading.place_of(request.model), request, scratch, backend)
    except BaseException:
        scratch.cleanup()
        raise


def _of_module(live: nn.Module, request: ModelRequest, scratch: tempfile.TemporaryDirectory[str]) -> Checkpoint:
    module = loading.language_model(live)
    tokenizer = loading.load_tokenizer(request, [module.name_or_path])
    device = devices.resolve_device(module.device if request.device == "auto" else request.device)
    dtype = devices.parse_dtype(request.dtype) or main_dtype(module)
    skeleton = skeleton_of(live, dtype)
    if layer_replication(module):  # its layers share their tensors, which no other library's do
        skeleton = loading.empty_model(skeleton.config, dtype, request.trust_remote_code)
        skeleton.generation_config = copy.deepcopy(module.generation_config)
    processor = load_processor(request, [module.name_or_path], module.config)
    info = describe(module.name_or_path or type(module).__name__, skeleton, tokenizer, request.max_model_len, processor)
    is_asked = request.max_model_len is not None
    checkpoint = Checkpoint(scratch.name, False, live, device, dtype, info, is_asked, Layout(skeleton), scratch)
    checkpoint.save_without_weights()
    return checkpoint


def _of_saved(name: str, request: ModelRequest, scratch: tempfile.TemporaryDirectory[str], backend: str) -> Checkpoint:
    device, dtype = devices.resolve_device(request.device), devices.parse_dtype(request.dtype)
    with loading.reading_model(name):
        base = adapter_base(name)
        config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=request.trust_remote_code)
        check_head(name, base, config)
        if getattr(config, "is_encoder_decoder", False):
            raise UnsupportedError(f"the {backend} backend cannot run encoder-decoder models: transformers can")
        tokenizer = loading.load_tokenizer(request, [name, base])
        processor = load_processor(request, [name, base], config)
        dtype = dtype or loading.saved_dtype(config, device)
        skeleton = loading.empty_model(config, dtype, request.trust_remote_code)
        adapter = local_folder(name, ["adapter_*", *TOKENIZER_FILES]) if base else None
        if reshaped := adapter and trained_config(adapter, skeleton):  # so the library cannot start from the base
            skeleton = loading.empty_model(reshaped, dtype, request.trust_remote_code)
        with contextlib.suppress(OSError):  # it has none
            skeleton.generation_config = transformers.GenerationConfig.from_pretrained(base or name)
    info = describe(name, skeleton, tokenizer, request.max_model_len, processor)
    is_asked = request.max_model_len is not None
    checkpoint = Checkpoint(base or name, True, adapter, device, dtype, info, is_asked, Layout(skeleton), scratch)
    if reshaped:
        checkpoint.place, checkpoint.has_weights = checkpoint.save_without_weights(), False
    return checkpoint


def local_folder(place: str, patterns: list[str]) -> str:
    """For a hub id, it downloads the files that match."""
    import huggingface_hub

    return place if Path(place).is_dir() else huggingface_hub.snapshot_download(place, allow_patterns=patterns)
