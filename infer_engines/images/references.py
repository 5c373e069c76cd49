"""Finds the images that a request names, and their places in its messages. Reads none of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.requests import InferRequest

TAG = "<image>"
MAX_IMAGES = 256

_MAX_MESSAGES = 2**20
_PART_TYPES = ("image", "image_url", "image_pil")  # of transformers, OpenAI and vLLM
_PAYLOADS = (*_PART_TYPES, "url", "path")


def has_images(request: InferRequest) -> bool:
    return bool(listed_images(request)) or any(map(is_image_part, _all_parts(request.messages)))


def listed_images(request: InferRequest) -> list[Any]:
    return [] if request.images is None else checks.sized("images", request.images, MAX_IMAGES)


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def map_images(request: InferRequest, convert: Callable[[Any], Any]) -> InferRequest:
    """The request with `convert(image)` in place of each image that the engine would read, in any of its forms."""

    def converted(part: Any) -> Any:
        image = _payload(part) if is_image_part(part) else None
        return part if image is None else {"type": "image", "image": convert(image)}

    messages = request.messages
    if any(map(is_image_part, _all_parts(messages))):
        messages = [
            {**message, "content": [*map(converted, parts)]} if (parts := _parts(message)) else message
            for message in _messages(messages)
        ]
    return replace(request, messages=messages, images=[*map(convert, listed_images(request))])


def separate_images(messages: Sequence[Any], listed: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    """Messages with a bare `{"type": "image"}` wherever an image goes, and the images in that order.

    A tag, or a part that holds no image itself, takes the next of those `listed`.
    """
    bare, images = [], []
    for message in messages:
        parts = [piece for part in _as_parts(message) for piece in _split_at_tags(part, message)]
        if found := [_payload(part) for part in parts if is_image_part(part)]:
            message = {**message, "content": [{"type": "image"} if is_image_part(part) else part for part in parts]}
        bare.append(message)
        images += found
    check_count(sum(image is None for image in images), len(listed))
    remaining = iter(listed)
    return bare, checks.sized("images", [next(remaining) if image is None else image for image in images], MAX_IMAGES)


def images_of(request: InferRequest) -> list[Any]:
    """In the order of the prompt."""
    listed = listed_images(request)
    return listed if request.messages is None else separate_images(_messages(request.messages), listed)[1]


def check_count(places: int, images: int, marker: str = TAG) -> None:
    if places != images:
        raise InvalidRequestError(
            f"the request has {images} in images, and {places} of {marker} in its prompt: each image needs one"
        )


def _payload(part: Mapping[str, Any]) -> Any:
    image = next((part[key] for key in _PAYLOADS if part.get(key) is not None), None)
    if image is None and (unknown := {key for key, value in part.items() if value is not None} - {"type", "text"}):
        raise InvalidRequestError(f"an image part has {min(unknown)!r}, and takes one of {', '.join(_PAYLOADS)}")
    if isinstance(image, Mapping) and (detail := image.get("detail")) not in (None, "auto", "high"):
        raise UnsupportedError(f"an image's detail={detail!r} is not supported: the model's processor sets its size")
    return image


def _split_at_tags(part: Any, message: Mapping[str, Any]) -> Iterator[Any]:
    text = part.get("text") if isinstance(part, Mapping) and part.get("type") == "text" else None
    if not isinstance(text, str) or TAG not in text or message.get("role") == "assistant":  # a model may write anything
        yield part
        return
    for index, piece in enumerate(text.split(TAG)):
        if index:
            yield {"type": "image"}
        if piece:
            yield {"type": "text", "text": piece}


def _as_parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return [{"type": "text", "text": content}] if isinstance(content, str) else _parts(message)


# What is malformed has no parts here, and is refused when the chat is rendered.
def _parts(message: Any) -> Sequence[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return content if isinstance(content, Sequence) and not isinstance(content, str) else ()


def _messages(messages: Any) -> list[Any]:
    return [] if messages is None else checks.sized("messages", messages, _MAX_MESSAGES)


def _all_parts(messages: Any) -> Iterator[Any]:
    return (part for message in _messages(messages) for part in _parts(message))
