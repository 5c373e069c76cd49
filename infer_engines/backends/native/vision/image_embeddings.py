"""A prompt's images as the decoder takes them: embeddings, and their rotary positions."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class ImageEmbeddings:
    """Of one image under one set of weights. Block hashes include `serial`, so they cannot outlive those."""

    embeddings: Tensor  # [tokens, hidden]
    positions: Tensor  # [axes, tokens + 1], from 0. The last is that of the token after the image
    serial: int = field(default_factory=itertools.count().__next__, init=False)

    @property
    def nbytes(self) -> int:
        return self.embeddings.nbytes


class PromptImages:
    """A prompt up to the end of its last image. Qwen2-VL gives an image fewer positions than it has tokens."""

    def __init__(self, starts: Sequence[int], images: Sequence[ImageEmbeddings]) -> None:
        self._images = list(zip(starts, images, strict=True))
        self.keys = tuple((start, image.serial) for start, image in self._images)  # for block hashes
        self.end = starts[-1] + len(images[-1].embeddings)
        positions = torch.arange(self.end + 1, device="cpu").repeat(len(images[0].positions), 1)
        for start, image in self._images:
            after = start + len(image.embeddings)
            positions[:, start:after] = positions[:, start, None] + image.positions[:, :-1]
            positions[:, after:] += image.positions[:, -1:] - len(image.embeddings)
        self.rotary_shift = int(positions[0, -1]) - self.end  # from the index of a later token to its position
        self.positions = positions[:, :-1].to(images[0].embeddings.device)  # [axes, end]

    def write_(self, embeddings: Tensor, positions: Tensor, start: int, end: int) -> None:
        """Into tensors that begin at the prompt's token `start`."""
        known = self.positions[:, start:end]
        positions[:, : known.shape[1]] = known
        for at, image in self._images:
            first, last = max(at, start), min(at + len(image.embeddings), end)
            if first < last:
                embeddings[first - start : last - start] = image.embeddings[first - at : last - at]
