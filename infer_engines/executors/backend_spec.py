"""How another process builds the backend that `load_engine` was asked for."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import nn

from infer_engines import devices
from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.models import loading
from infer_engines.models.processors import NoProcessor, load_processor
from infer_engines.models.serialization import saved_files, write_files
from infer_engines.weights.checkpoints import adapter_base
from infer_engines.weights.modules import main_dtype
from infer_engines.weights.trees import skeleton_of


@dataclass(frozen=True)
class BackendSpec:
    """For a live module it holds everything but the weights, which follow as the first update."""

    load: Callable[..., Backend]
    request: ModelRequest
    options: dict[str, Any]
    files: dict[str, str]  # of a tokenizer that is an object, and of a module's config
    generation_config: Any = None  # of a module
    needs_tensors: bool = True  # another library's engine reads only the shapes of a module

    def build(self, folder: str) -> Backend:
        write_files(self.files, Path(folder))
        request = replace(self.request, tokenizer=folder) if self.files else self.request
        if self.generation_config is not None:
            device = devices.resolve_device(request.device)
            request = replace(request, model=self._blank_module(folder), device=device, share_weights=False)
        return self.load(request, **self.options)

    def checksum(self, skeleton: Any) -> str | None:
        """Of the checkpoint, whose name may stand for other weights in a later commit, or on another node."""
        if self.generation_config is not None:
            return None
        name = str(self.request.model)
        digest = xxhash.xxh3_128(str(getattr(skeleton.config, "_commit_hash", None)).encode())
        for folder in filter(None, [name, adapter_base(name)]):
            for path in sorted([*Path(folder).glob("*.safetensors"), *Path(folder).glob("*model*.bin")]):
                with path.open("rb") as file:
                    while piece := file.read(1 << 24):
                        digest.update(piece)
        return digest.hexdigest()

    def platform(self) -> str | None:
        """What decides how this process rounds, if the answers must not depend on which replica gives them."""
        if not self.options.get("deterministic"):
            return None
        return f"torch {torch.__version__} on {devices.model_name(devices.resolve_device(self.request.device))}"

    def _blank_module(self, folder: str) -> nn.Module:
        trusted = self.request.trust_remote_code
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trusted)
        assert isinstance(self.request.dtype, torch.dtype)
        module = loading.empty_model(config, self.request.dtype, trusted, "cpu" if self.needs_tensors else "meta")
        module.name_or_path, module.generation_config = self.request.model, self.generation_config
        blank: nn.Module = module
        return blank


def spec_for(
    load: Callable[..., Backend], request: ModelRequest, options: dict[str, Any], *, needs_tensors: bool
) -> BackendSpec:
    if not isinstance(request.model, nn.Module):
        request = replace(request, model=_absolute(loading.place_of(request.model)))
        if isinstance(given := request.tokenizer, str | os.PathLike | None):
            return BackendSpec(load, replace(request, tokenizer=given and _absolute(os.fspath(given))), options, {})
        files = saved_files(given, loading.load_tokenizer(request, []))
        return BackendSpec(load, replace(request, tokenizer=None), options, files)

    module = loading.language_model(request.model)
    dtype = devices.parse_dtype(request.dtype) or main_dtype(module)
    skeleton, places = skeleton_of(request.model, dtype), [module.name_or_path]
    processor = load_processor(request, places, module.config)
    processor = None if isinstance(processor, NoProcessor) else processor
    files = saved_files(copy.deepcopy(skeleton.config), processor, loading.load_tokenizer(request, places))
    request = replace(request, model=module.name_or_path or type(module).__name__, tokenizer=None, dtype=dtype)
    return BackendSpec(load, request, options, files, skeleton.generation_config, needs_tensors)


def _absolute(place: str) -> str:
    """The other process may have another working directory."""
    return str(Path(place).resolve()) if place and Path(place).is_dir() else place
