"""LMDeploy's real PyTorch engine on a CPU.

Faked: the device (no_gpu.py), and the kernels for attention and for experts, which LMDeploy has no plain torch
version of. It is also let take the CPU and float32, so that the oracle's tolerance applies. The scheduler, executor,
block tables, prefix cache, models and weight loaders are LMDeploy's own.
"""

import functools
import logging
import types

import torch
from torch.nn import functional

from infer_engines.backends.lmdeploy.pytorch import import_engine
from tests.backends.lmdeploy import no_gpu


class _PagedAttention:
    def __init__(self, scale):
        self.scale = scale

    def forward(self, query, key, value, k_cache, v_cache, attn_metadata, **unused):
        """query, key, value: [tokens, heads, dim]. The caches: [blocks, block size, heads, dim]."""
        counts, block_size, outputs = attn_metadata.q_seqlens.tolist(), k_cache.shape[1], []
        sequences = zip(query.split(counts), key.split(counts), value.split(counts), strict=True)
        for (queries, keys, values), blocks, length in zip(
            sequences, attn_metadata.block_offsets.long(), attn_metadata.kv_seqlens.tolist(), strict=True
        ):
            positions = torch.arange(length)
            new = positions[-len(queries) :]
            k_cache[blocks[new // block_size], new % block_size] = keys
            v_cache[blocks[new // block_size], new % block_size] = values
            history = [cache[blocks].flatten(0, 1)[:length] for cache in (k_cache, v_cache)]
            attended = functional.scaled_dot_product_attention(
                *(tensor.transpose(0, 1) for tensor in (queries, *history)),
                attn_mask=positions <= new[:, None],
                scale=self.scale,
                enable_gqa=True,
            )
            outputs.append(attended.transpose(0, 1))
        return torch.cat(outputs)


class _ImageAttention:
    def forward(self, query, key, value, q_seqlens, **unused):
        """query, key, value: [patches, heads, dim], image after image."""
        images = zip(
            *(tensor.transpose(0, 1).split(q_seqlens.tolist(), 1) for tensor in (query, key, value)), strict=True
        )
        return torch.cat([functional.scaled_dot_product_attention(*image) for image in images], 1).transpose(0, 1)


class _Experts:
    def __init__(self, renormalize):
        self.renormalize = renormalize

    def update_weights(self, gate_up, down):
        return gate_up, down

    def forward(self, hidden, shares, chosen, gate_up, down, *unused, **also_unused):
        """hidden: [tokens, hidden]. shares, chosen: [tokens, k]. The weights: [experts, out, in]."""
        if self.renormalize:
            shares = shares / shares.sum(-1, keepdim=True)
        gate, up = torch.einsum("th,tkoh->tko", hidden, gate_up[chosen]).chunk(2, -1)
        return torch.einsum("tk,tki,tkhi->th", shares, functional.silu(gate) * up, down[chosen])


def _operators():
    from lmdeploy.pytorch.backends import attention
    from lmdeploy.pytorch.backends.default import DefaultOpsBackend

    builders = {
        "PagedAttention": lambda num_heads, head_size, scale=None, **_: _PagedAttention(scale),
        "FlashAttention": lambda *_, **__: _ImageAttention(),
        "FusedMoE": lambda top_k, num_experts, renormalize=False, **_: _Experts(renormalize),
    }

    class CpuOperators(DefaultOpsBackend):
        @classmethod
        def build_op(cls, spec, **options):  # from 0.18
            match type(spec).__name__:
                case "PagedAttentionBuildSpec":
                    return _PagedAttention(spec.scale)
                case "FlashAttentionBuildSpec":
                    return _ImageAttention()
                case "FusedMoEBuildSpec":
                    return _Experts(spec.renormalize)
            return super().build_op(spec, **options)

        @classmethod
        def get_layer_impl_builder(cls, kind):  # before
            if kind.name in builders:
                return types.SimpleNamespace(build=builders[kind.name])
            return super().get_layer_impl_builder(kind)

        @staticmethod
        def get_attention_metadata_cls():
            return attention.AttentionMetadata

        @classmethod
        def update_step_context(cls, step):
            step.attn_metadata = attention.AttentionMetadata(
                step.is_decoding, step.block_offsets, q_seqlens=step.q_seqlens, kv_seqlens=step.kv_seqlens
            )
            return step

    return CpuOperators


@functools.cache
def install():
    import torch._dynamo  # It lists torch's functions as it is imported, and must see the real ones.

    import_engine()
    from lmdeploy.messages import PytorchEngineConfig
    from lmdeploy.pytorch.backends import selector
    from lmdeploy.pytorch.messages import HistoryLogits

    logging.getLogger("lmdeploy").setLevel(logging.WARNING)
    no_gpu.install()
    operators = _operators()
    selector._get_backend = lambda: operators
    validate = PytorchEngineConfig.__post_init__

    @functools.wraps(validate)
    def validate_for_cpu(config):
        dtype = config.dtype
        config.device_type, config.dtype = "cuda", "auto"
        validate(config)
        config.dtype = dtype

    PytorchEngineConfig.__post_init__ = validate_for_cpu
    # It keeps the logits of a prompt's chunks as 16-bit words, two of which make a float32.
    HistoryLogits.get_logits = lambda history: torch.from_numpy(history.get_real()).view(torch.float32)
