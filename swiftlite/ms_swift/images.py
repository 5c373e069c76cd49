"""ms-swift's ways to give images, where they are looser than the engine's."""

from collections.abc import Mapping, Sequence
from typing import Any

from infer_engines.images.references import TAG, is_image_part


def with_tags(messages: Sequence[Any], images: int) -> list[Any]:
    """If the messages give the images no place, they go at the start of the first from the user."""
    messages = list(messages)
    if not images or any(map(_places_an_image, messages)):
        return messages
    for index, message in enumerate(messages):
        if isinstance(message, Mapping) and message.get("role") == "user":
            if isinstance(content := message.get("content"), str):
                messages[index] = {**message, "content": TAG * images + content}
            elif isinstance(content, list | tuple):
                messages[index] = {**message, "content": [*({"type": "image"} for _ in range(images)), *content]}
            break
    return messages


def _places_an_image(message: object) -> bool:
    if not isinstance(message, Mapping) or message.get("role") == "assistant":
        return False
    if not isinstance(content := message.get("content"), list | tuple):
        return isinstance(content, str) and TAG in content
    return any(is_image_part(part) or (isinstance(part, Mapping) and TAG in str(part.get("text"))) for part in content)
