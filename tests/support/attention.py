"""An attention kernel against the textbook formula in float64."""

import functools

import torch
from torch import nn

from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Sequence, Span
from infer_engines.backends.native.window import FULL, Window

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SCALE = 0.2
SHARED = 2 * BLOCK_SIZE
WINDOWS = [FULL, Window(sliding=1), Window(sliding=23), Window(chunk=35)]


def textbook(query, key, value, window, softcap, sinks):
    """Each is [heads, tokens, dim]. The queries are those of the last tokens."""
    key, value = (each.double().repeat_interleave(len(query) // len(key), 0) for each in (key, value))
    scores = SCALE * query.double() @ key.mT
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    column = torch.arange(key.shape[1])
    row = column[-query.shape[1] :, None]
    is_seen = (column <= row) & (row - column < window.sliding) & (row // window.chunk == column // window.chunk)
    weights = scores.exp() * is_seen
    return (
        weights
        / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None]))
        @ value
    )


def sinks_of(shape):
    """From one that takes nothing to one that takes nearly all."""
    return (
        torch.tensor([-torch.inf, *torch.linspace(0, 8, shape.heads - 1)]).to(shape.dtype) if shape.has_sinks else None
    )


@functools.cache
def _inputs_and_expected(shape, window, length):
    """Every build of a kernel is held to the same ones."""
    generator = torch.Generator().manual_seed(0)
    sizes = (shape.heads, shape.key_dim), (shape.kv_heads, shape.key_dim), (shape.kv_heads, shape.value_dim)
    tensors = [torch.randn(2, heads, length, dim, generator=generator).to(shape.dtype) for heads, dim in sizes]
    for tensor in tensors:
        tensor[1, :, :SHARED] = tensor[0, :, :SHARED]
    return tensors, [
        textbook(*(tensor[which] for tensor in tensors), window, shape.softcap, sinks_of(shape)) for which in range(2)
    ]


def assert_attends(kernel, shape, window=FULL, length=100, device="cpu"):
    """Two sequences with a shared prefix, on scattered pages among NaN: chunks, then a mixed step, then decoding."""
    tensors, expected = _inputs_and_expected(shape, window, length)
    generator = torch.Generator().manual_seed(0)
    tables = torch.randperm(2 * (length // BLOCK_SIZE + 1), generator=generator).view(2, -1)
    tables[1, : SHARED // BLOCK_SIZE] = tables[0, : SHARED // BLOCK_SIZE]
    sequences = [Sequence([0] * length, 0, blocks=table) for table in tables.tolist()]
    cache = KVCache([shape], tables.numel(), torch.device(device))
    cache.allocate()
    cache.layers[0].fill_(torch.nan)
    runner, options = Runner(cache, kernel), {"scaling": SCALE, "softcap": shape.softcap}
    options |= {"sliding_window": window.sliding, "attention_chunk_size": window.chunk}
    options["s_aux"] = sinks_of(shape).to(device) if shape.has_sinks else None
    for step in [
        [(0, 0, 1)],
        [(0, 1, 41), (1, SHARED, SHARED + 3)],
        [(1, SHARED + 3, SHARED + 4), (0, 41, length - 1)],
        [(0, length - 1, length), (1, SHARED + 4, SHARED + 5)],
    ]:
        spans = [Span(sequences[which], start, end, end, []) for which, start, end in step]
        *inputs, wanted = (
            torch.cat([each[which][:, start:end] for which, start, end in step], 1) for each in (*tensors, expected)
        )
        attention = runner.attention(spans, runner.packer.pack(spans))
        found = attention.attend(nn.Identity(), *(each[None].to(device) for each in inputs), options)
        torch.testing.assert_close(
            found[0].transpose(0, 1).cpu().double(), wanted, atol=TOLERANCES[shape.dtype], rtol=0
        )
