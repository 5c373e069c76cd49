"""Draws tokens by the Gumbel-max trick, with noise that is a pure function of seed, sample index and position.

It is far less sensitive than an inverse CDF to the rounding that differs between batch shapes. Drawing a block of
the vocabulary by its mass, and then a token of that block, gives the same distribution from little noise.
"""

import torch
from torch import Tensor
from torch.nn import functional

from infer_engines import devices

BLOCK = 256


def draw(logprobs: Tensor, keys: Tensor) -> Tensor:
    """logprobs: [rows, vocab]; keys: [rows, 3], the seed, the sample's index and the position -> ids: [rows]"""
    if spare := -logprobs.shape[1] % BLOCK:
        logprobs = functional.pad(logprobs, (0, spare), value=-torch.inf)
    blocks = logprobs.view(len(keys), -1, BLOCK)
    noise = _noise(keys, BLOCK + blocks.shape[1])
    if noise.device != logprobs.device:
        noise = devices.send(noise, logprobs.device)
    block = (blocks.exp().sum(-1).log() + noise[:, BLOCK:]).argmax(-1)
    in_block = blocks[torch.arange(len(keys), device=block.device), block]  # [rows, BLOCK]
    return block * BLOCK + (in_block + noise[:, :BLOCK]).argmax(-1)


def signed(bits: int) -> int:
    """The int64 with the same 64 bits. torch has no arithmetic on uint64."""
    return bits - (bits >> 63 << 64)


def _noise(keys: Tensor, count: int) -> Tensor:
    seed, index, position = keys.split(1, -1)
    state = _mix(_mix(_mix(seed) ^ index) ^ position)
    bits = _mix(state ^ _mix(torch.arange(count, device=keys.device)))
    uniform = (_shifted(bits, 12).double() + 0.5) * 2.0**-52  # never 0 or 1
    return uniform.log_().neg_().log_().neg_().float()


def _mix(state: Tensor) -> Tensor:
    """The SplitMix64 hash."""
    state = state + signed(0x9E3779B97F4A7C15)
    state = (state ^ _shifted(state, 30)) * signed(0xBF58476D1CE4E5B9)
    state = (state ^ _shifted(state, 27)) * signed(0x94D049BB133111EB)
    return state ^ _shifted(state, 31)


def _shifted(bits: Tensor, places: int) -> Tensor:
    """To the right, with zeros in place of the sign."""
    return (bits >> places) & ((1 << 64 - places) - 1)
