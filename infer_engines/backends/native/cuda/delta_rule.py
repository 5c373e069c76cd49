"""The gated delta rule in Triton. A program keeps some columns of one head's state in registers over all the tokens."""

import triton
import triton.language as tl
from torch import Tensor

from infer_engines.backends.native.cuda.alignment import aligned

_COLUMNS = 16  # every state's width is a multiple of this


def delta_rule_(state: Tensor, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    """A `DeltaRuleKernel`."""
    batch, heads, key_dim, value_dim = state.shape
    out = query.new_empty(value.shape)
    delta_rule_kernel[batch * heads, value_dim // _COLUMNS](
        *(state, *map(aligned, (query, key, value, g, beta)), out, value.shape[1], key_dim**-0.5),
        HEADS=heads,
        KEY_HEADS=key.shape[2],
        KEY_DIM=key_dim,
        VALUE_DIM=value_dim,
        KEY_WIDTH=triton.next_power_of_2(key_dim),
        COLUMNS=_COLUMNS,
        BY_CHANNEL=g.ndim == 4,
        enable_fp_fusion=False,  # so that a token rounds alike in each copy of an unrolled loop
    )
    return out


@triton.jit(do_not_specialize=["tokens"])
def delta_rule_kernel(
    states, queries, keys, values, log_decays, betas, out, tokens, scale,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    KEY_WIDTH: tl.constexpr, COLUMNS: tl.constexpr, BY_CHANNEL: tl.constexpr,
):  # fmt: skip
    task = tl.program_id(0).to(tl.int64)
    head, first = task % HEADS, task // HEADS * tokens
    row, column = tl.arange(0, KEY_WIDTH), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_real = row < KEY_DIM
    cells = states + (task * KEY_DIM + row[:, None]) * VALUE_DIM + column[None, :]
    state = tl.load(cells, is_real[:, None], 0.0)
    for step in range(tokens):
        at = (first + step) * HEADS + head
        key_at = ((first + step) * KEY_HEADS + head // (HEADS // KEY_HEADS)) * KEY_DIM + row
        query = tl.load(queries + key_at, is_real, 0.0).to(tl.float32)
        key = tl.load(keys + key_at, is_real, 0.0).to(tl.float32)
        query *= scale / tl.sqrt(tl.sum(query * query) + 1e-6)
        key /= tl.sqrt(tl.sum(key * key) + 1e-6)
        if BY_CHANNEL:
            state *= tl.exp(tl.load(log_decays + at * KEY_DIM + row, is_real, 0.0).to(tl.float32))[:, None]
        else:
            state *= tl.exp(tl.load(log_decays + at).to(tl.float32))
        value = tl.load(values + at * VALUE_DIM + column).to(tl.float32)
        delta = (value - tl.sum(state * key[:, None], 0)) * tl.load(betas + at).to(tl.float32)
        state += key[:, None] * delta[None, :]
        tl.store(out + at * VALUE_DIM + column, tl.sum(state * query[:, None], 0).to(out.dtype.element_ty))
    tl.store(cells, state, is_real[:, None])
