"""A row's images: those of its column, and those in its messages."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import xxhash

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.images.references import has_images, map_images
from infer_engines.images.sources import file_bytes
from infer_engines.requests import InferRequest
from swiftlite.data.chats import Message
from swiftlite.templates.images import find_image


@dataclass(frozen=True)
class Images:
    messages: Any  # the row's, with each image as the engine takes it
    listed: Any  # those of the column
    found: list[Any]  # of both kinds: paths of files, URLs and data URIs

    @classmethod
    def of(cls, messages: list[Message], cell: Any, beside: Path | None) -> Self | None:
        listed = [image for image in (cell if isinstance(cell, list) else [cell]) if not is_blank(image)]
        if not has_images(given := InferRequest(messages, listed)):
            return None
        found = []

        def find(image: Any) -> Any:
            if not isinstance(image, str | dict):
                raise checks.refusal("an image", "a path, a URL, base64, or an object with bytes or a path", image)
            found.append(find_image(image, beside))
            return found[-1]

        request = map_images(given, find)
        return cls(request.messages, request.images, found)

    @property
    def inline_bytes(self) -> int:
        return sum(len(image) for image in self.found if isinstance(image, str))

    def digest_of_files(self) -> bytes:
        """The row names them, and does not say what they show."""
        digest = xxhash.xxh3_64()
        for path in (image for image in self.found if isinstance(image, Path)):
            try:
                digest.update(file_bytes(path))
            except InvalidRequestError:  # its row will fail, with the cause
                digest.update(b"unread")
        return digest.digest()


def is_blank(cell: Any) -> bool:
    return cell is None or cell == [] or (isinstance(cell, str) and not cell.strip())
