"""Selects rows from a batch's tensors, and joins those of several batches."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.images.vision import is_by_token

# How much of the first axis a row has, in the model inputs that are stacked by image. None for a row without images.
ImageExtents = Mapping[str, int] | None


@dataclass(frozen=True)
class ModelInputs:
    tensors: Mapping[str, Tensor]
    extents: Sequence[ImageExtents]  # one for each row

    def select(self, rows: list[int]) -> dict[str, Tensor]:
        if self._has_images() and all(self.extents[row] is None for row in rows):
            return {}  # as for any batch of text: a model does not take empty pixels
        selected = {}
        for name, tensor in self.tensors.items():
            if not self.is_by_image(name):
                if len(tensor) != len(self.extents):
                    raise InvalidRequestError(f"model_inputs[{name!r}] lacks one entry for each row of the batch")
                selected[name] = tensor[rows]
                continue
            parts = tensor.split([extents[name] if extents else 0 for extents in self.extents])
            selected[name] = torch.cat([parts[row] for row in rows])
        return selected

    def is_by_image(self, name: str) -> bool:
        return any(name in extents for extents in self.extents if extents)

    def _has_images(self) -> bool:
        return any(extents is not None for extents in self.extents)


def joined_inputs(parts: Sequence[ModelInputs], shifts: Sequence[int], width: int) -> dict[str, Tensor]:
    """`shifts` is the padding that each part's prompts gain, and `width` is that of prompt and completion together."""
    inputs = {}
    for name, like in {name: tensor for part in parts for name, tensor in part.tensors.items()}.items():
        by_image = any(part.is_by_image(name) for part in parts)
        tensors = [
            part.tensors.get(name, like.new_zeros(0 if by_image else len(part.extents), *[0] * (like.ndim - 1)))
            for part in parts
        ]
        inputs[name] = joined(tensors, 0, shifts, width) if is_by_token(name) else joined(tensors, 0)
    return inputs


def joined(tensors: Sequence[Tensor], filler: float, shifts: Sequence[int] | None = None, width: int = 0) -> Tensor:
    """Along the first axis, with the others padded at their ends. The second starts at `shifts`, and spans `width`."""
    if shifts is None:
        shifts = [0] * len(tensors)
    sizes = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    if width:
        sizes[0] = width
    table = tensors[0].new_full((sum(map(len, tensors)), *sizes), filler)
    for tensor, shift, place in zip(tensors, shifts, torch.split(table, [*map(len, tensors)]), strict=True):
        (place[:, shift:] if shift else place)[tuple(map(slice, tensor.shape))] = tensor
    return table


def distinct_groups(groups: Sequence[Tensor]) -> Tensor:
    """A part that has a number of an earlier part's is moved past all of those."""
    merged = groups[0]
    for group in groups[1:]:
        collides = bool(torch.isin(group, merged).any())
        merged = torch.cat([merged, group + merged.max() + 1 if collides else group])
    return merged


def row_numbers(index: object, count: int) -> list[int]:
    if isinstance(index, slice):
        return list(range(count)[index])
    wanted = "a row's number, a slice, a list of rows or a mask with a bool for each row"
    try:
        given = torch.as_tensor(index, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise checks.refusal("a batch's index", wanted, index) from None
    if isinstance(index, tuple | bool) or given.ndim > 1 or (given.numel() and given.is_floating_point()):
        raise checks.refusal("a batch's index", wanted, index)
    if given.dtype != torch.bool:
        given = given.long()
    elif given.shape != (count,):
        raise InvalidRequestError(f"the batch has {count} rows, and the mask has the shape {[*given.shape]}")
    return torch.arange(count, device="cpu")[given].view(-1).tolist()
