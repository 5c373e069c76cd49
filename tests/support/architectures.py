"""Any causal architecture of transformers as a tiny random model."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

LAYERS = 4
WINDOW = 24  # of sliding and chunked attention, and how many tokens an indexer picks

# Each value, and the fields of a config that get it.
_SIZES = {
    0: "pad_token_id",
    0.1: "initializer_range",
    1: "bos_token_id n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    2: "eos_token_id num_key_value_heads linear_num_key_heads num_experts_per_tok top_k_experts",
    4: "num_attention_heads linear_num_value_heads linear_num_heads",
    8: "num_experts num_local_experts n_routed_experts mamba_n_heads mamba_num_heads laurel_rank",
    16: "hidden_size_per_layer_input qk_rope_head_dim qk_nope_head_dim linear_key_head_dim linear_value_head_dim "
    "linear_head_dim mamba_d_head mamba_head_dim mamba_d_state state_size ssm_state_size mamba_chunk_size chunk_size",
    WINDOW: "sliding_window attention_chunk_size index_topk indexer_budget",
    32: "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank o_lora_rank moe_intermediate_size "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size "
    "index_head_dim indexer_head_dim index_n_heads indexer_n_heads",  # fewer index heads would give ties
    64: "hidden_size",
    96: "intermediate_size intermediate_size_mlp",
    128: "mamba_d_ssm",
    1024: "vocab_size vocab_size_per_layer_input",
    2048: "max_position_embeddings",
}
# Most would otherwise have four layers of one kind.
_BY_TYPE = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "mamba2": {"num_heads": 4},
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
    if "num_kv_shared_layers" in fields:
        settings["num_kv_shared_layers"] = 2
    return type(default)(**settings | {"num_hidden_layers": LAYERS} | _BY_TYPE.get(model_type, {}) | changes)


def tiny_of(model_type, seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **changes)).float().eval()
