"""Resizes an image before its processor sees it, for a model whose trainer did so."""

from __future__ import annotations

import math
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from PIL.Image import Image

# Of the image processor. It is saved with that, and so reaches workers and a server's clients.
_ATTRIBUTE = "swiftlite_resizing"


@dataclass(frozen=True)
class Resizing:
    max_pixels: int | None = None  # a larger image is first scaled down to this area
    # With `token_side`, the image is then cut into whole tokens of that many pixels a side, and this size is final.
    token_side: int | None = None
    min_tokens: int = 0
    max_tokens: int = 0

    @classmethod
    def of(cls, processor: Any) -> Resizing:
        return cls(**getattr(processor.image_processor, _ATTRIBUTE, {}))

    def set_on(self, processor: Any) -> None:
        setattr(processor.image_processor, _ATTRIBUTE, self.settings())

    def settings(self) -> dict[str, int]:
        return {name: value for name, value in asdict(self).items() if value}

    def __bool__(self) -> bool:
        return bool(self.settings())

    def __call__(self, image: Image) -> Image:
        from PIL.Image import Resampling

        if self.max_pixels and image.width * image.height > self.max_pixels:
            aspect = image.width / image.height
            height = math.sqrt(self.max_pixels / aspect)
            image = image.resize((max(int(height * aspect), 1), max(int(height), 1)), Resampling.BILINEAR)
        if self.token_side:
            image = image.resize(self._in_whole_tokens(image.size, self.token_side), Resampling.BICUBIC)
        return image

    def _in_whole_tokens(self, size: tuple[int, int], side: int) -> tuple[int, int]:
        counts, area = [max(round(length / side), 1) for length in size], math.prod(size)
        if math.prod(counts) > self.max_tokens:
            excess = math.sqrt(area / (self.max_tokens * side**2))
            counts = [max(math.floor(length / excess / side), 1) for length in size]
        elif math.prod(counts) < self.min_tokens:
            shortfall = math.sqrt(self.min_tokens * side**2 / area)
            counts = [math.ceil(length * shortfall / side) for length in size]
        return counts[0] * side, counts[1] * side
