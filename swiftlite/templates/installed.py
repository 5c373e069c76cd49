"""A template of the installed ms-swift, for a name that swiftlite does not reproduce."""

from __future__ import annotations

import contextlib
import copy
import importlib.metadata
import sys
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from infer_engines.errors import InvalidRequestError, SwiftliteError, UnsupportedError
from infer_engines.images.references import TAG, has_images, is_image_part, listed_images, separate_images
from infer_engines.requests import InferRequest
from swiftlite.templates.rendering import JINJA_HINT, Message

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

    from infer_engines.images.vision import Vision


def has_ms_swift() -> bool:
    return any(importlib.metadata.distributions(name="ms-swift"))


def is_installed(name: str) -> bool:
    if not has_ms_swift():
        return False
    with contextlib.redirect_stdout(sys.stderr):  # what it imports may print
        from swift.template import TEMPLATE_MAPPING

    return name in TEMPLATE_MAPPING


class InstalledTemplate:
    """`options` are those of ms-swift's `get_template`. It gets no path or URL to read."""

    def __init__(self, name: str, tokenizer: PreTrainedTokenizerBase, vision: Vision | None, **options: Any) -> None:
        from swift.template import get_template

        self._name, self._vision = name, vision
        try:
            self._template = get_template(_as_processor(tokenizer, vision), template_type=name, **options)
        except Exception as error:  # one may need its model's own code, or a library
            raise UnsupportedError(
                f"ms-swift's template {name!r} cannot be set up ({error!r}): {JINJA_HINT}"
            ) from error

    @property
    def stop_words(self) -> list[str]:
        words = self._template.template_meta.stop_words
        return [word if isinstance(word, str) else self._template.tokenizer.decode(word) for word in words if word]

    def request(
        self, messages: Sequence[Message], tools: object, options: Mapping[str, Any], images: Sequence[Any]
    ) -> InferRequest:
        from swiftlite.templates.encoded import request_from

        prepared: Sequence[Any] = ()
        if has_images(given := InferRequest(messages, images)):
            if self._vision is None:
                raise UnsupportedError(f"ms-swift's template {self._name!r} takes no images here: {JINJA_HINT}")
            messages, references = separate_images(messages, listed_images(given))
            prepared = self._vision.prepare(references)
        row = {"messages": [_in_plain_text(message) for message in messages], "tools": tools}
        row |= {"images": [image.pixels for image in prepared], "chat_template_kwargs": dict(options)}
        try:
            encoded = self._template.encode(row, return_template_inputs=True)
        except SwiftliteError:
            raise
        except Exception as error:  # it checks a chat with assertions
            raise InvalidRequestError(f"ms-swift's template {self._name!r} refused the prompt: {error!r}") from error
        # An engine that resizes as ms-swift does must not do so twice.
        return request_from(encoded, self._vision, prepared if self._vision and self._vision.resizing else None)

    def answer(self, text: str, options: Mapping[str, Any]) -> str:
        from swift.template import Template

        inputs, template = SimpleNamespace(chat_template_kwargs=options), self._template
        if type(template).decode_generate_ids is Template.decode_generate_ids:
            return str(template.decode_generate_ids([], template_inputs=inputs)) + text
        token_ids = template.tokenizer.encode(text, add_special_tokens=False)  # this one also edits the answer
        return str(template.decode_generate_ids(token_ids, template_inputs=inputs))


def _in_plain_text(message: Message) -> dict[str, Any]:
    """ms-swift would fetch whatever any other part names."""
    if not isinstance(parts := message.get("content"), list | tuple):
        return dict(message)
    texts = [TAG if is_image_part(part) else part.get("text") if isinstance(part, Mapping) else None for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise UnsupportedError("content parts other than text and images are not supported")
    return {**message, "content": "".join(map(str, texts))}


def _as_processor(tokenizer: PreTrainedTokenizerBase, vision: Vision | None) -> Any:
    """With the notes that ms-swift's loader leaves on it. That loader runs a checkpoint's code unasked."""
    import torch
    import transformers
    from swift.model import ModelInfo, ModelMeta

    try:
        config = transformers.AutoConfig.from_pretrained(
            tokenizer.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except (OSError, ValueError):  # a tokenizer that is kept apart from its model
        config = transformers.PretrainedConfig()
    processor = copy.copy(vision.processor if vision else tokenizer)
    # No limit, so that nothing is truncated. Not multimodal, or `<img>path</img>` in a prompt would read that file.
    processor.model_info = ModelInfo(
        config.model_type, tokenizer.name_or_path, torch.float32, None, None, None, config=config, task_type="causal_lm"
    )
    processor.model_meta = ModelMeta(config.model_type, [])
    return processor
