"""Draws tokens by the Gumbel-max trick, with noise that is a pure function of seed, sample index and position.

It is far less sensitive than an inverse CDF to the rounding that differs between batch shapes. Drawing a block of
the vocabulary by its mass, and then a token of that block, gives the same distribution from little noise.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from infer_engines import devices

_BLOCK = 256

NoiseKey = tuple[int, int, int]  # seed, sample index, position


def draw(logprobs: Tensor, keys: Sequence[NoiseKey]) -> Tensor:
    """logprobs: [rows, vocab] -> ids: [rows]"""
    if spare := -logprobs.shape[1] % _BLOCK:
        logprobs = functional.pad(logprobs, (0, spare), value=-torch.inf)
    blocks = logprobs.view(len(keys), -1, _BLOCK)
    noise = devices.send(_gumbel(keys, _BLOCK + blocks.shape[1]), logprobs.device)
    block = (blocks.exp().sum(-1).log() + noise[:, _BLOCK:]).argmax(-1)
    in_block = blocks[torch.arange(len(keys), device=block.device), block]  # [rows, _BLOCK]
    return block * _BLOCK + (in_block + noise[:, :_BLOCK]).argmax(-1)


def _gumbel(keys: Sequence[NoiseKey], count: int) -> NDArray[np.float32]:
    """Made on the host, so that a seed means the same on every device."""
    state = np.zeros((len(keys), 1), dtype=np.uint64)
    for part in np.array(keys, dtype=np.uint64).T:
        state = _mix(state ^ part[:, None])
    bits = _mix(state ^ _mix(np.arange(count, dtype=np.uint64)))
    uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52  # never 0 or 1
    return np.asarray(-np.log(-np.log(uniform)), dtype=np.float32)


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The SplitMix64 hash."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
