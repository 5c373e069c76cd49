"""Any causal architecture of transformers as a tiny random model."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

LAYERS = 4
WINDOW = 24  # of sliding and chunked attention, and how many tokens an indexer picks

# Each value, and the fields of a config that get it.
_SIZES = {
    0: "pad_token_id",
    0.1: "initializer_range",
    1: "bos_token_id n_group topk_group num_expert_group n_groups mamba_n_groups "
    "first_k_dense_replace num_dense_layers",
    2: "eos_token_id num_key_value_heads linear_num_key_heads num_experts_per_tok top_k_experts num_experts_per_token",
    4: "num_attention_heads linear_num_value_heads linear_num_heads n_head n_heads attention_heads "
    "decoder_attention_heads encoder_attention_heads",
    8: "num_experts num_local_experts n_routed_experts mamba_n_heads mamba_num_heads laurel_rank",
    16: "hidden_size_per_layer_input qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_d_head mamba_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size",
    WINDOW: "sliding_window attention_chunk_size index_topk indexer_budget keep_window_size window_size floor_scale "
    "sliding_window_size attention_window_size rel_extent log_scaling_n_floor",
    32: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
    "index_head_dim indexer_head_dim index_n_heads indexer_n_heads",  # fewer index heads would give ties
    64: "hidden_size d_model n_embd emb_dim",
    96: "intermediate_size intermediate_size_mlp ffn_dim decoder_ffn_dim encoder_ffn_dim dff d_inner",
    128: "mamba_d_ssm",
    1024: "vocab_size vocab_size_per_layer_input",
    2048: "max_position_embeddings",
}
_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1}
_INDEXER = {
    "indexer_n_heads": 32,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": WINDOW,
    "indexer_compress_ratio": 4,
}
# These would otherwise have four layers of one kind, sizes that do not fit together, or none for a required field.
_BY_TYPE = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 4},
    **{model_type: {"rotary_dim": 8} for model_type in ("codegen", "gptj")},
    **{model_type: {"head_dim": 16} for model_type in ("helium", "hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    **dict.fromkeys(("qwen4_exp", "qwen4_exp_text"), _INDEXER | {"ngram_vocab_size_base": 512, "ple_embed_dim": 64}),
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "kolibri1_1": {
        "num_attention_heads": 64,
        "index_num_heads": 32,
        "index_pool_size": 64,
        "index_compression": 4,
        "index_num_local_tokens": 8,
    },
    "longcat_flash": {
        "head_dim": 16,
        "moe_topk": 2,
        "zero_expert_num": 2,
        "ffn_hidden_size": 96,
        "expert_ffn_hidden_size": 32,
    },
    "minimax": {"block_size": 16},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_block_size": 8,
        "index_n_heads": 2,
        "index_topk_blocks": 3,
        "rotary_dim": 16,
    },
    "modernbert-decoder": {"local_attention": 2 * WINDOW},
    "zaya": {"num_experts_per_tok": 1},
    "nemotron": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
}


def tiny_config(model_type, **changes):
    default = AutoConfig.for_model(model_type).get_text_config()
    fields = {name: value for name, value in default.to_dict().items() if value is not None}
    settings = {name: size for size, names in _SIZES.items() for name in names.split() if name in fields}
    depth = getattr(default, "num_hidden_layers", None)
    for name, value in fields.items():
        if isinstance(value, list) and len(value) == depth and name not in settings:  # one entry for each layer
            settings[name] = ([*dict.fromkeys(value)] * LAYERS)[:LAYERS]
    if "kv_lora_rank" in settings:  # latent attention has a key for each head, and derives the head's width
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    if "decoder_layers" in fields:
        settings["decoder_layers"] = LAYERS
    if "is_decoder" in fields:
        settings["is_decoder"] = True
    if "num_kv_shared_layers" in fields:
        settings["num_kv_shared_layers"] = 2
    return type(default)(**settings | {"num_hidden_layers": LAYERS} | _BY_TYPE.get(model_type, {}) | changes)


def tiny_of(model_type, seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **changes)).float().eval()
