"""Loads what turns a vision-language model's images into tensors."""

import contextlib
import copy
import os
from dataclasses import dataclass
from typing import Any

import transformers

from infer_engines.images.resizing import Resizing
from infer_engines.models.spec import ModelRequest


@dataclass(frozen=True)
class NoProcessor:
    """The model still takes text."""

    reason: str


def has_vision(config: Any) -> bool:
    return getattr(config, "vision_config", None) is not None


def load_processor(request: ModelRequest, fallbacks: list[str | None], config: Any) -> Any:
    """None for a text model, and `NoProcessor` if none can be loaded."""
    given: Any = request.tokenizer
    if not has_vision(config):
        return None
    if isinstance(given, transformers.ProcessorMixin):
        return given
    named = os.fspath(given) if isinstance(given, str | os.PathLike) else None
    reason = "no processor was found for it: pass its own as tokenizer="
    places = [*filter(None, [named, *fallbacks, getattr(given, "name_or_path", None)])]
    for place in places:
        try:
            processor = _from_pretrained(place, config, request.trust_remote_code)
        except ImportError as error:
            reason = f"its processor cannot be loaded: {str(error).strip().partition('. ')[0]}"
        except Exception:  # the hub and transformers each have errors of their own for a file that is not there
            continue
        else:
            if hasattr(processor, "image_processor"):
                if given is not None and place != named:
                    processor.chat_template = _template_of(given, request) or processor.chat_template
                elif place != places[0]:  # an adapter that was saved with a tokenizer, and no processor
                    with contextlib.suppress(OSError, ValueError, TypeError):
                        if (own := _template_of(places[0], request)) not in (None, processor.tokenizer.chat_template):
                            processor.chat_template = own
                return processor
    return NoProcessor(reason)


def resizing_processor(
    request: ModelRequest, fallbacks: list[str | None], config: Any, tokenizer: Any, resizing: Resizing
) -> Any:
    """What to give an engine as `tokenizer=`, so that it resizes each image before the processor gets it."""
    processor = load_processor(request, fallbacks, config)
    if not isinstance(processor, transformers.ProcessorMixin):
        return tokenizer  # so the engine takes no images
    processor = copy.copy(processor)  # it may be the caller's
    processor.tokenizer, processor.image_processor = tokenizer, copy.copy(processor.image_processor)
    resizing.set_on(processor)
    return processor


def with_template_of(processor: Any, tokenizer: Any) -> Any:
    """A trainer renders chats with the processor's template, which the tokenizer often lacks or has an older one of."""
    template = getattr(processor, "chat_template", None)
    if template and template != tokenizer.chat_template:
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = template
    return tokenizer


def without_video(kind: Any) -> Any:
    """The processor class, less its video part, which cannot be made without torchvision."""
    attributes = [name for name in kind.get_attributes() if "video" not in name]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda cls: attributes)})


def _from_pretrained(place: str, config: Any, trust_remote_code: bool) -> Any:
    try:
        return transformers.AutoProcessor.from_pretrained(place, trust_remote_code=trust_remote_code)
    except (ImportError, OSError, ValueError):
        kind = transformers.PROCESSOR_MAPPING.get(type(config), None)
        if not hasattr(kind, "get_attributes") or "video_processor" not in kind.get_attributes():
            raise
        return without_video(kind).from_pretrained(place, trust_remote_code=trust_remote_code)


def _template_of(tokenizer: Any, request: ModelRequest) -> Any:
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=request.trust_remote_code)
    return tokenizer.chat_template
