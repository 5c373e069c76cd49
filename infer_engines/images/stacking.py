"""The ways in which processors join the tensors of single images into those of a batch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Rows = Sequence[Sequence[Tensor]]  # for each prompt, a tensor for each of its images
Stacker = Callable[[Rows], Tensor]


def by_image(rows: Rows) -> Tensor:
    """[images or their patches, ...], as for LLaVA and Qwen2-VL."""
    return _joined([tensor for row in rows for tensor in row])


def by_prompt(rows: Rows) -> Tensor:
    """[prompts, tiles, ...], as for SmolVLM. The model passes over tiles of zeros."""
    nothing = next(tensor for row in rows for tensor in row)[0, :0]
    return _joined([_joined([nothing, *(tensor[0] for tensor in row)])[None] for row in rows])


def learn(rows: Rows, stacked: Tensor) -> Stacker:
    """The way that gives the shape of `stacked`, if either does."""
    return by_image if len(stacked) == sum(len(tensor) for row in rows for tensor in row) else by_prompt


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Along the first axis, with the others padded with zeros to the largest."""
    sizes = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_zeros(sum(map(len, tensors)), *sizes)
    for tensor, place in zip(tensors, torch.split(joined, [len(tensor) for tensor in tensors]), strict=True):
        place[tuple(map(slice, tensor.shape))] = tensor
    return joined
