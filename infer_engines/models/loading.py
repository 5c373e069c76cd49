"""From the arguments of `load_engine` to weights in this process."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from infer_engines import checks, devices
from infer_engines.errors import InvalidRequestError, SwiftliteError, UnsupportedError, WeightSyncError
from infer_engines.models.heads import check_head
from infer_engines.models.info import describe
from infer_engines.models.local import LocalModel, why_unshareable
from infer_engines.models.processors import has_vision, load_processor
from infer_engines.models.spec import ModelInfo, ModelRequest
from infer_engines.weights.checkpoints import adapter_base, attach_adapter
from infer_engines.weights.modules import has_peft_layers, main_dtype, slots, unwrap
from infer_engines.weights.names import abridged
from infer_engines.weights.sharding import why_unreadable
from infer_engines.weights.sources import Source

DTYPE_KEYWORD = "torch_dtype" if transformers.__version__.startswith("4.") else "dtype"


def load_model(request: ModelRequest) -> tuple[LocalModel, ModelInfo]:
    if isinstance(request.model, nn.Module):
        with Source(request.model) as source:  # so that, for a sharded one, every rank hears of an error
            module = language_model(request.model)
            name = module.name_or_path or type(module).__name__
            tokenizer = load_tokenizer(request, [module.name_or_path])
            processor = load_processor(request, [module.name_or_path], module.config)
            model = _from_module(module, source, request)
    else:
        name = place_of(request.model)
        model, tokenizer, processor = _from_checkpoint(name, request)
    return model, describe(name, model.view(), tokenizer, request.max_model_len, processor)


def language_model(live: nn.Module) -> Any:
    module: Any = unwrap(live)
    if not (isinstance(module, transformers.PreTrainedModel) and module.can_generate()):
        raise UnsupportedError(f"a {type(module).__name__} is not a transformers model with a language-model head")
    return module


def place_of(model: object) -> str:
    if not isinstance(model, str | os.PathLike):
        raise checks.refusal("model", "a hub id, a folder or a torch module", model)
    name: str = os.fspath(model)
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or Path(name).exists() or not name):
        raise InvalidRequestError(f"cannot load the model {name!r}: there is no such folder")
    return name


def auto_class_for(config: Any) -> Any:
    if has_vision(config) and type(config) in transformers.AutoModelForImageTextToText._model_mapping:  # noqa: SLF001
        return transformers.AutoModelForImageTextToText
    is_seq2seq = getattr(config, "is_encoder_decoder", False)
    return transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM


def empty_model(config: Any, dtype: torch.dtype, trust_remote_code: bool, device: str = "meta") -> Any:
    with torch.device(device):
        options = {"trust_remote_code": trust_remote_code, DTYPE_KEYWORD: dtype}
        model = auto_class_for(config).from_config(config, **options)
    model.tie_weights()
    return model


def saved_dtype(config: Any, device: torch.device) -> torch.dtype:
    return devices.default_dtype(device, config.to_dict().get("dtype") or vars(config).get("torch_dtype"))


@contextlib.contextmanager
def reading_model(name: str) -> Iterator[None]:
    try:
        yield
    except WeightSyncError as error:
        raise InvalidRequestError(f"cannot load the model {name!r}: {error}") from error
    except (SwiftliteError, MemoryError):
        raise
    except Exception as error:  # the hub, safetensors and transformers each have errors of their own
        raise InvalidRequestError(f"cannot load the model {name!r}: {_gist(error)}") from error


def _gist(error: Exception) -> str:
    """Its first line, and the next one if that is only a heading, as torch's is over the tensors that do not fit."""
    first, *rest = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return " ".join([first, *rest[:1]]) if first.endswith(":") else first


def _from_module(module: Any, source: Source, request: ModelRequest) -> LocalModel:
    for name, tensor, *_ in () if source.sharded else slots(module):
        if reason := why_unreadable(tensor):
            raise UnsupportedError(f"an engine cannot start from this module, whose {name} is {reason}")
    device = devices.resolve_device(module.device if request.device == "auto" else request.device)
    dtype = devices.parse_dtype(request.dtype) or main_dtype(module)
    obstacle = why_unshareable(request.model, device, dtype)
    if request.merge_lora and has_peft_layers(module):
        obstacle = obstacle or "merge_lora=True needs a copy to merge into"
    if obstacle and request.share_weights:
        raise UnsupportedError(f"share_weights=True cannot be honoured for this module: {obstacle}")
    if not obstacle and request.share_weights is not False:
        return LocalModel(module, device, dtype, shared=True)
    model = LocalModel.copy_of(source, device, dtype, request.merge_lora, deterministic=request.deterministic)
    source.check_forwards(model.hooks())
    return model


def _from_checkpoint(name: str, request: ModelRequest) -> tuple[LocalModel, Any, Any]:
    if request.share_weights:
        raise UnsupportedError("share_weights=True needs a live module, not a checkpoint")
    device, dtype = devices.resolve_device(request.device), devices.parse_dtype(request.dtype)
    with reading_model(name):
        base = adapter_base(name)
        config = transformers.AutoConfig.from_pretrained(base or name, trust_remote_code=request.trust_remote_code)
        check_head(name, base, config)
        tokenizer = load_tokenizer(request, [name, base])
        processor = load_processor(request, [name, base], config)
        dtype = dtype or saved_dtype(config, device)
        with torch.random.fork_rng(devices=[]):  # building a layer may draw from the caller's generator
            module = _load_weights(base or name, config, dtype, request.trust_remote_code)
        if base:
            module = attach_adapter(module, name)
    if getattr(module, "is_quantized", False):
        return LocalModel(module.to(device), device, dtype, shared=False), tokenizer, processor
    # What transformers returns maps the checkpoint's files, which a trainer may overwrite while we run.
    model = LocalModel.copy_of(Source(module), device, dtype, request.merge_lora, deterministic=request.deterministic)
    return model, tokenizer, processor


def _load_weights(name: str, config: Any, dtype: torch.dtype, trust_remote_code: bool) -> Any:
    # transformers' own error for a wrong shape does not name the tensor.
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, DTYPE_KEYWORD: dtype}
    module, report = auto_class_for(config).from_pretrained(name, trust_remote_code=trust_remote_code, **options)
    if misfits := sorted(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]):
        raise InvalidRequestError(f"the checkpoint {name!r} has {abridged(misfits)} in another shape than its config")
    if missing := sorted(report["missing_keys"]):
        raise InvalidRequestError(f"the checkpoint {name!r} lacks {len(missing)} tensors, such as {missing[0]}")
    return module


def load_tokenizer(request: ModelRequest, fallbacks: list[str | None]) -> Any:
    given: Any = request.tokenizer
    if isinstance(given, transformers.ProcessorMixin):
        return given.tokenizer
    if isinstance(given, transformers.PreTrainedTokenizerBase):
        return given
    if not isinstance(given, str | os.PathLike | None):
        raise checks.refusal("tokenizer", "a hub id, a folder or a transformers tokenizer or processor", given)
    cause = None
    places = [os.fspath(given)] if given else [place for place in fallbacks if place]
    for place in places:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(place, trust_remote_code=request.trust_remote_code)
        except (OSError, ValueError, TypeError) as error:
            cause = error
            continue
        # Given a folder with no tokenizer files, transformers builds one that knows only its special tokens.
        if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1:
            return tokenizer
    where = f"in {' or '.join(map(repr, places))}" if places else "for this module"
    raise InvalidRequestError(f"found no tokenizer {where}: pass tokenizer=") from cause
