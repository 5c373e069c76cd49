"""What the C and the Triton kernels of recurrent layers are held to."""

import torch
from transformers import DynamicCache

from infer_engines.weights.trees import mirror

SIZES = [(3, 1, 2, 2, 128, 128), (2, 9, 4, 2, 48, 80)]  # batch, tokens, heads, key heads, key dim, value dim


def assert_follows_delta_rule(kernel, sizes, dtype, by_channel):
    """Against the rule as a product of matrices in float64. The rows around the batch's must stay as they are."""
    batch, tokens, heads, key_heads, key_dim, value_dim = sizes
    torch.manual_seed(0)
    query, key = (
        torch.randn(2, batch, key_heads, key_dim, tokens).to(dtype).movedim(-1, 2)
    )  # as a convolution leaves them
    value, beta = torch.randn(batch, tokens, heads, value_dim).to(dtype), torch.rand(batch, tokens, heads).to(dtype)
    g = -torch.randn(batch, tokens, heads, key_dim if by_channel else 1).square()
    g[0, 0, 0] = -torch.inf
    pool = torch.randn(batch + 2, heads, key_dim, value_dim)
    after, outputs = pool.double(), []
    for token in range(tokens):
        q, k = (each[:, token, :, :, None].double().repeat_interleave(heads // key_heads, 1) for each in (query, key))
        q, k = (each / (each.mT @ each + 1e-6).sqrt() for each in (q, k))
        rate, decayed = beta[:, token, :, None, None], g[:, token, :, :, None].double().exp() * after[1:-1]
        after[1:-1] = (torch.eye(key_dim) - rate * k @ k.mT) @ decayed + rate * k @ value[:, token, :, None].double()
        outputs.append((q.mT @ after[1:-1])[:, :, 0] / key_dim**0.5)

    found = kernel(pool[1:-1], query, key, value, g if by_channel else g[..., 0], beta)
    assert found.dtype is dtype
    torch.testing.assert_close(pool.double(), after, atol=2e-6, rtol=2e-6)
    torch.testing.assert_close(found.double(), torch.stack(outputs, 1), atol=1e-6, rtol=torch.finfo(dtype).eps)


def assert_same_logits(model, fusions):
    """Of two chunks and two single tokens on transformers' cache, with and without the fusions."""
    fusions.use_in_(view := mirror(model))
    input_ids = torch.arange(3, 31).view(2, 14)
    logits = []
    for module in (view, model):
        cache = DynamicCache(config=model.config)
        with torch.no_grad():
            parts = [module(ids, past_key_values=cache).logits for ids in input_ids.split([7, 5, 1, 1], 1)]
        logits.append(torch.cat(parts, 1))
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
