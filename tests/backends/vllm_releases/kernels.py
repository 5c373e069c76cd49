"""In plain torch, the native code that vLLM 0.7.3 runs a Llama with on a CPU: four operators, and paged attention.

Its own kernels do not build against today's torch. Attention and all-reduce it takes from Intel's extension.
"""

import torch
from torch.nn import functional

_operators = torch.library.Library("_C", "FRAGMENT")


def _operator(schema):
    def register(function):
        _operators.define(function.__name__ + schema + " -> ()")
        _operators.impl(function.__name__, function, "CPU")
        return function

    return register


@_operator("(Tensor(a!) out, Tensor hidden, Tensor weight, float epsilon)")
def rms_norm(out, hidden, weight, epsilon):
    out.copy_(functional.rms_norm(hidden, weight.shape, weight, epsilon))


@_operator("(Tensor(a!) hidden, Tensor(b!) residual, Tensor weight, float epsilon)")
def fused_add_rms_norm(hidden, residual, weight, epsilon):
    rms_norm(hidden, residual.add_(hidden), weight, epsilon)


@_operator("(Tensor(a!) out, Tensor gate_and_up)")
def silu_and_mul(out, gate_and_up):
    gate, up = gate_and_up.chunk(2, -1)
    out.copy_(functional.silu(gate) * up)


@_operator("(Tensor positions, Tensor(a!) query, Tensor(b!) key, int head_size, Tensor table, bool is_neox)")
def rotary_embedding(positions, query, key, head_size, table, is_neox):
    assert is_neox
    cos, sin = table[positions, None].chunk(2, -1)
    for states in (query, key):
        heads = states.unflatten(-1, (-1, head_size))
        first, second = heads.chunk(2, -1)
        heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


class Collectives:
    @staticmethod
    def all_reduce(tensor, group):
        torch.distributed.all_reduce(tensor, group=group)
        return tensor


class PagedAttention:
    """A cache is [block, head, slot, head size], and queries, keys and values are [token, head, head size]."""

    @staticmethod
    def reshape_and_cache(key, value, keys, values, slots):
        blocks, offsets = slots // keys.shape[2], slots % keys.shape[2]
        keys[blocks, :, offsets], values[blocks, :, offsets] = key, value

    @staticmethod
    def single_query_cached_kv_attention(out, query, keys, values, _heads, scale, tables, lengths, *_):
        for row, length in enumerate(lengths.tolist()):
            out[row : row + 1] = _attend(query[row : row + 1], keys, values, tables[row], length, scale)

    @staticmethod
    def flash_attn_varlen_func(out, query, keys, values, starts, key_starts, _query, _key, scale, _causal, tables, _):
        for row, length in enumerate(key_starts.diff().tolist()):
            span = slice(starts[row], starts[row + 1])
            out[span] = _attend(query[span], keys, values, tables[row], length, scale)


def _attend(query, keys, values, table, length, scale):
    key, value = (cache[table].transpose(0, 1).flatten(1, 2)[:, :length] for cache in (keys, values))
    visible = torch.ones(len(query), length, dtype=torch.bool).tril(length - len(query))
    heads = functional.scaled_dot_product_attention(
        query.transpose(0, 1), key, value, visible, scale=scale, enable_gqa=True
    )
    return heads.transpose(0, 1)
