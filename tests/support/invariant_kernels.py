"""The batch-invariant Triton kernels against float64, and against themselves in other batches, on any device."""

from functools import partial

import numpy as np
import torch

from infer_engines.backends.native.attention.metadata import Bucket, GraphPacker
from infer_engines.backends.native.cuda import attention, int8, pointwise
from infer_engines.backends.native.cuda.invariant import TritonOperators
from infer_engines.backends.native.fusions.forms import NormForm
from infer_engines.backends.native.scheduler import Span
from tests.support.fusions import assert_right, random
from tests.support.shared_prefixes import Layer, slots_of

attend = partial(attention.attend, invariant=True)


def operators_on(device):
    return TritonOperators(torch.device(device))


def order_interpreted_dots(monkeypatch):
    """The interpreter's `tl.dot` is numpy's BLAS, whose sums depend on a row's place in the tile. A GPU's do not."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, a, b, total, *precision):
        operands = (np.ascontiguousarray(each.data, np.float32) for each in (a, b))
        return TensorHandle(np.einsum("ik,kj->ij", *operands) + total.data, total.dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", dot)


def assert_rows_are_independent(compute, x, exact):
    """Alone, at another place in a tile, and at another alignment in memory."""
    assert_right(whole := compute(x), exact)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    for rows in (slice(-1, None), slice(-18, None), slice(1, None)):
        assert torch.equal(compute(shifted[rows]), whole[rows]), rows


def assert_linear(rows, depth, columns, dtype, device="cpu"):
    x, weight, bias = (
        random(*size, dtype=dtype, device=device) for size in [(rows, depth), (columns, depth), [columns]]
    )
    weight *= depth**-0.5
    exact = x.double() @ weight.double().T
    assert_rows_are_independent(lambda x: operators_on(device).linear(x, weight, bias), x, exact + bias)
    assert_right(operators_on(device).linear(x, weight.T.contiguous().T, None), exact)  # as GPT-2 stores it


def assert_matmul(dtype, device="cpu"):
    a, b = random(2, 37, 50, dtype=dtype, device=device), random(2, 50, 40, dtype=dtype, device=device) / 8
    assert_right(whole := operators_on(device).matmul(a, b), a.double() @ b.double())
    assert torch.equal(operators_on(device).matmul(a[1:, 35:36], b[1:, :, 7:]), whole[1:, 35:36, 7:])


def assert_grouped_matmul(dtype, device="cpu"):
    x, weights = random(75, 72, dtype=dtype, device=device), random(3, 72, 40, dtype=dtype, device=device) / 8
    ends = torch.tensor([70, 70, 75], dtype=torch.int32, device=device)
    exact = torch.cat([x[:70].double() @ weights[0].double(), x[70:].double() @ weights[2].double()])
    assert_rows_are_independent(
        lambda x: operators_on(device).grouped_matmul(x, weights, (ends - 75 + len(x)).relu()), x, exact
    )


def assert_sums_and_norms(width, dtype, device="cpu"):
    x, weight = random(21, width, dtype=dtype, device=device), random(width, dtype=dtype, device=device)
    terms = x.float() / width**0.5
    assert_rows_are_independent(operators_on(device).sum_rows, terms, terms.double().sum(1))
    exact = x.double() * weight / (x.double().square().mean(1, keepdim=True) + 0.01).sqrt()
    assert_rows_are_independent(lambda x: pointwise.rms_norm(x, weight, NormForm(0.0, 0.01)), x, exact)


def assert_int8_linear(rows, depth, columns, dtype, device="cpu"):
    weight = torch.randint(-128, 128, (columns, depth), generator=torch.Generator().manual_seed(0)).to(
        device, torch.int8
    )
    x, bias = random(1, rows, depth, dtype=dtype, device=device), random(columns, dtype=dtype, device=device)
    groups = -(-depth // 64)
    scales = torch.linspace(0.5, 2, groups * columns, device=device).view(groups, columns).T / 128 / depth**0.5
    exact = x.double() @ (weight.double() * scales.repeat_interleave(64, 1)[:, :depth]).T
    assert_right(found := int8.linear(x, weight, scales, bias), exact + bias)
    assert found.dtype is dtype
    assert_right(int8.linear(x[0, 0], weight, scales, None), exact[0, 0])


def attention_differs(kernel, shape, spans, window, device="cpu"):
    """The other ways to compute the tokens of a step that give other bits. Its last sequence must decode."""
    layer = Layer(kernel, shape, max(spans[-1].sequence.blocks) + 1, window, device)
    (inputs, exact), pack, last = layer.prepare(spans), layer.runner.packer.pack, spans[-1]
    bucket = Bucket(len(exact) + 1, len(spans), layer.runner.tile_tokens)
    batch = GraphPacker(layer.runner.cache, [bucket], max(span.end for span in spans)).pad(spans, bucket)
    together = layer.attend(batch, [torch.cat([each, each[:, :, :1]], 2) for each in inputs])[:-1]
    layer.assert_close(together, exact)

    tokens = [Span(span.sequence, at, at + 1, at + 1, []) for span in spans for at in range(span.start, span.end)]
    prefill = Span(last.sequence, last.start - 5, last.end, last.end, [])  # which writes its keys again as they are
    entries = layer.runner.cache.layers[0][slots_of(last)[prefill.start :]].transpose(0, 1)[None]
    heads = inputs[0][:, :, [-1] * 6], *entries.split([shape.key_dim, shape.value_dim], -1)
    others = {
        "in a decode step": layer.attend(pack(tokens), inputs),
        "alone": layer.attend(pack([last]), [each[:, :, -1:] for each in inputs]),
        "in a prefill": layer.attend(pack([prefill]), heads)[-1:],
    }
    return [name for name, other in others.items() if not torch.equal(other, together[-len(other) :])]
