"""The fused CUDA kernels against float64 and against transformers' own roundings, on any device that runs them."""

import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2MLP, Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb
from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

from infer_engines.backends.native.attention.interface import AttentionOptions
from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import Packer
from infer_engines.backends.native.attention.rotation import Angles
from infer_engines.backends.native.cuda import cache_write, experts
from infer_engines.backends.native.cuda.fusions import CudaKernelSet
from infer_engines.backends.native.fusions.modules import Fusions
from infer_engines.backends.native.scheduler import Sequence, Span
from infer_engines.weights.trees import mirror
from tests.support.architectures import tiny_config

NORMS = [LlamaRMSNorm, Gemma2RMSNorm, Qwen3NextRMSNormGated]
ACTIVATIONS = {"silu": LlamaMLP, "gelu_pytorch_tanh": Gemma2MLP}
HEADS = [(4, 2, 32, 32), (7, 1, 80, 20)]  # query and KV heads, their width, and how much of that is rotated
GROUP_SIZES = [[0, 70, 1, 0, 64, 17, 0], [1, 1, 1], [0, 0, 5]]


def random(*shape, dtype, device):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


def fused(module):
    weight = next(module.parameters())
    Fusions(CudaKernelSet(weight.dtype, weight.device)).use_in_(view := mirror(module))
    assert "forward" in vars(view)
    assert "forward" not in vars(module)
    return view


def assert_right(found, exact, transformers=None):
    """In 16 bits, the order of a sum or the last bit of an `exp` moves a few values. Another rounding moves many."""
    tolerance = 8 * torch.finfo(found.dtype).eps if found.itemsize == 2 else 1e-5
    torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=tolerance)
    if transformers is not None and found.itemsize == 2:
        assert (found != transformers).float().mean() < 0.01


@torch.no_grad()
def assert_normalises(kind, width, dtype, device="cpu"):
    module = kind(width, eps=0.01).to(device, dtype)
    weight = module.weight.copy_(random(width, dtype=dtype, device=device)).double() + (kind is Gemma2RMSNorm)
    x, gate = random(1, 3, 7, 2 * width, dtype=dtype, device=device).chunk(2, -1)  # whose rows lie apart
    exact = x.double() * weight / (x.double().square().mean(-1, keepdim=True) + 0.01).sqrt()
    if gates := [gate] * (kind is Qwen3NextRMSNormGated):
        exact *= gate.double() * gate.double().sigmoid()
    assert_right(fused(module)(x, *gates), exact, module(x, *gates))


@torch.no_grad()
def assert_activates(name, dtype, device="cpu"):
    model_type = "llama" if name == "silu" else "gemma2"
    module = ACTIVATIONS[name](tiny_config(model_type, intermediate_size=1100)).to(device, dtype)
    view, x = fused(module), 2 * random(1, 5, 64, dtype=dtype, device=device)
    gate, up = module.gate_proj(x), module.up_proj(x)
    view.down_proj.forward = lambda x: x
    assert_right(view(x), module.act_fn(gate.double()) * up.double(), module.act_fn(gate) * up)


def assert_rotates_and_stores(sizes, dtype, device="cpu"):
    (heads, kv_heads, dim, rotated), tokens = sizes, 6
    cache = KVCache([shape := LayerShape(heads, kv_heads, dim, dim, dtype)], 3, torch.device(device))
    cache.allocate()
    cache.layers[0].fill_(torch.nan)
    projected = random(1, tokens, heads + 2 * kv_heads, dim, dtype=dtype, device=device).transpose(1, 2)
    query, key, value = projected.split([heads, kv_heads, kv_heads], 1)
    angles = Angles(*random(2, 1, tokens, rotated, dtype=dtype, device=device).sin())
    batch = Packer(cache, 8).pack([Span(Sequence([0] * 19, 0, blocks=[2, 0]), 13, 19, 19, [])])
    queries = cache_write.store(query, key, value, cache, 0, batch, AttentionOptions.of(shape, {}, angles))

    def plain(dtype):
        both = apply_rotary_pos_emb(*(each[..., :rotated].to(dtype) for each in (query, key, *angles)))
        return torch.cat([torch.cat(both, 1), projected[:, : heads + kv_heads, :, rotated:].to(dtype)], -1)

    keys, values = cache.layers[0][[45, 46, 47, 0, 1, 2]].transpose(0, 1)[None].chunk(2, -1)
    assert_right(found := torch.cat([queries, keys], 1), plain(torch.float64))
    assert torch.equal(found, plain(dtype))
    assert torch.equal(values, value)
    assert cache.layers[0][3:45].isnan().all()


def assert_multiplies_groups(sizes, is_transposed, dtype, device="cpu"):
    x, weight = (random(*shape, dtype=dtype, device=device) for shape in [(sum(sizes), 72), (len(sizes), 72, 88)])
    weight = (weight.mT.contiguous().mT if is_transposed else weight) / 16
    found = experts.grouped_mm(x, weight, torch.tensor(sizes, device=device).cumsum(0).int())
    assert_right(found, torch.cat([a.double() @ b.double() for a, b in zip(x.split(sizes), weight, strict=True)]))
