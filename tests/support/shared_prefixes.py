"""Steps of long sequences that share prefixes, against the textbook formula in float64."""

from itertools import count

import torch
from torch import nn

from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, KVCache
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.scheduler import Sequence, Span
from infer_engines.backends.native.window import FULL
from tests.support.attention import SCALE, TOLERANCES, sinks_of, textbook


def tree(*branches):
    """The spans of its leaves. A branch is (end, branches...), and a leaf a length or the range of a prefill."""
    blocks = count()

    def spans(branch, table):
        if isinstance(branch, tuple):
            table = table + [next(blocks) for _ in range(len(table), branch[0] // BLOCK_SIZE)]
            return [span for each in branch[1:] for span in spans(each, table)]
        start, end = (branch.start, branch.stop) if isinstance(branch, range) else (branch - 1, branch)
        table = table + [next(blocks) for _ in range(len(table), -(-end // BLOCK_SIZE))]
        return [Span(Sequence([0] * end, 0, blocks=table), start, end, end, [])]

    return spans((0, *branches), [])


def group(prompt, length, n=8):
    return (prompt, *[length] * n)


# Prefixes that end inside a split and at its edge, sequences of other lengths, and prefill between them.
MIXED = (
    (200, group(700, 1100, n=3), (512, 513, 600, 520), 260),
    range(500, 530),
    (640, 700, range(640, 657), 641, 641),
    1,
)


def slots_of(span):
    table = torch.tensor(span.sequence.blocks)
    return (table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()[: span.end]


class Layer:
    """Random keys and values for the steps of `tree`, among NaN."""

    def __init__(self, kernel, shape, blocks, window=FULL, device="cpu"):
        self.shape, self.window, self.device = shape, window, device
        self.runner = Runner(KVCache([shape], blocks, torch.device(device)), kernel)
        self.runner.cache.allocate()
        self.options = {"scaling": SCALE, "softcap": shape.softcap}
        self.options |= {"sliding_window": window.sliding, "attention_chunk_size": window.chunk}
        self.options["s_aux"] = sinks_of(shape).to(device) if shape.has_sinks else None
        self._generator = torch.Generator().manual_seed(0)

    def prepare(self, spans, through_kernel=False):
        """The step's queries, keys and values, and its result. The C kernel has its own order inside a block."""
        shape, cache = self.shape, self.runner.cache.layers[0]
        entries = self._random(*cache.shape)
        cache.fill_(torch.nan)
        earlier = torch.cat([slots_of(span)[: span.start] for span in spans]).unique()
        if through_kernel:
            blocks, sizes = (each.tolist() for each in (earlier // BLOCK_SIZE).unique(return_counts=True))
            fills = [Span(Sequence([0] * n, 0, blocks=[at]), 0, n, n, []) for at, n in zip(blocks, sizes, strict=True)]
            query = self._random(len(earlier), shape.heads, shape.key_dim)
            self.attend(self.runner.packer.pack(fills), self._inputs(query, entries[earlier]))
        else:
            cache[earlier] = entries[earlier].to(self.device)
        queries = [self._random(span.end - span.start, shape.heads, shape.key_dim) for span in spans]
        expected = [
            textbook(
                *(each.transpose(0, 1) for each in (query, *self._split(entries[slots_of(span)]))),
                *(self.window, shape.softcap, sinks_of(shape)),
            )
            for span, query in zip(spans, queries, strict=True)
        ]
        new = torch.cat([slots_of(span)[span.start :] for span in spans])
        return self._inputs(torch.cat(queries), entries[new]), torch.cat(expected, 1).transpose(0, 1)

    def attend(self, batch, inputs):
        return self.runner.attention((), batch).attend(nn.Identity(), *inputs, self.options)[0]

    def assert_close(self, found, expected):
        torch.testing.assert_close(found.cpu().double(), expected, atol=TOLERANCES[self.shape.dtype], rtol=0)

    def _random(self, *size):
        return torch.randn(size, generator=self._generator).to(self.shape.dtype)

    def _split(self, entries):
        return entries.split([self.shape.key_dim, self.shape.value_dim], -1)

    def _inputs(self, query, entries):
        return [each.contiguous().to(self.device).transpose(0, 1)[None] for each in (query, *self._split(entries))]


def assert_step(kernel, shape, spans, window=FULL, device="cpu", through_kernel=False):
    layer = Layer(kernel, shape, max(spans[-1].sequence.blocks) + 1, window, device)
    inputs, expected = layer.prepare(spans, through_kernel)
    layer.assert_close(layer.attend(layer.runner.packer.pack(spans), inputs), expected)
