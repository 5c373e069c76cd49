"""What `LoraConfig` and `save_pretrained` can put into a folder. Names that start with "newer" need peft past 0.14."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support import models

VOCAB = len(models.smol_tokenizer())
NEW = [VOCAB, VOCAB + 1]
TIED, BIASED = {"tie_word_embeddings": True}, {"attention_bias": True}
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
# Its experts are square and stored transposed, so an update the wrong way round would still fit.
GPT_OSS = {"model_type": "gpt_oss", "intermediate_size": 64, "num_local_experts": 4, "num_experts_per_tok": 2}
EXPERTS = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
ENDS = ["embed_tokens", "lm_head"]
TOKENS = {"trainable_token_indices": [7, 101, 103]}


def qwen3_5(seed=0, **overrides):
    """Multimodal, so that `AutoModelForCausalLM` loads only a part of its checkpoint."""
    text = {"vocab_size": VOCAB, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 32}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "initializer_range": 0.15}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "eos_token_id": models.EOS}
    text["rope_parameters"] = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = AutoConfig.for_model("qwen3_5", text_config=text | overrides, vision_config=vision)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForImageTextToText.from_config(config).eval()


@dataclass(frozen=True)
class Case:
    lora: dict = field(default_factory=dict)  # for `LoraConfig`
    model: dict = field(default_factory=dict)  # for `build`
    saving: dict = field(default_factory=dict)  # for `save_pretrained`
    build: Callable = models.tiny
    adds_tokens: bool = False  # to the tokenizer, which is saved beside the adapter, and to the model
    merges_only: bool = False

    @property
    def keeps_shape(self):
        return not self.adds_tokens and "layer_replication" not in self.lora

    def base(self, seed=0, **overrides):
        model = self.build(seed=seed, **self.model | overrides)
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):  # they start at zero, which would hide a lost one
                parameter.data.normal_(std=0.1, generator=torch.Generator().manual_seed(seed))
        return model

    def save(self, folder):
        """Writes `base` and `adapter`, and returns the trained model."""
        model = AutoModelForCausalLM.from_pretrained(models.save(self.base(), folder / "base"))
        if self.adds_tokens:
            tokenizer = copy.deepcopy(models.smol_tokenizer())
            tokenizer.add_tokens(["<plan>", "</plan>"])
            tokenizer.save_pretrained(folder / "adapter")
            model.resize_token_embeddings(len(tokenizer))
        policy = models.with_lora(model, task_type="CAUSAL_LM", **copy.deepcopy(self.lora))
        policy.save_pretrained(folder / "adapter", **self.saving)
        return policy


def as_peft_loads(folder):
    return AutoPeftModelForCausalLM.from_pretrained(folder).eval()


CASES = {
    "scaling": Case(
        {"r": 6, "lora_alpha": 5, "use_rslora": True, "rank_pattern": {"q_proj": 2}, "alpha_pattern": {"v_proj": 3}}
    ),
    "choice of layers": Case(
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1], "layers_pattern": "layers"}
    ),
    "regex and dropout in a bin file": Case(
        {"target_modules": r".*_proj", "exclude_modules": ["k_proj"], "lora_dropout": 0.5},
        saving={"safe_serialization": False},
    ),
    "transposed dora": Case({"fan_in_fan_out": True, "use_dora": True}, {"model_type": "gpt2"}),
    "all biases": Case({"bias": "all", "target_modules": ["q_proj"]}, BIASED),
    "biases of the targets": Case({"bias": "lora_only", "target_modules": ["q_proj"]}, BIASED),
    "lora_bias": Case({"lora_bias": True, "target_modules": ["q_proj", "o_proj"]}, BIASED),
    "lora_bias where there is no bias": Case({"lora_bias": True}),
    "saved embeddings": Case(saving={"save_embedding_layers": True}),
    "modules to save, and saved embeddings": Case(
        {"modules_to_save": [*ENDS, "norm"]}, saving={"save_embedding_layers": True}
    ),
    "added tokens, saved whole": Case({"modules_to_save": ENDS}, adds_tokens=True),
    "added tokens under a tied lora": Case({"target_modules": ["embed_tokens", "q_proj"]}, TIED, adds_tokens=True),
    "added tokens in the tokenizer alone": Case(saving={"save_embedding_layers": False}, adds_tokens=True),
    "repeated layers": Case({"layer_replication": [[0, 2], [1, 2]]}),
    "reordered layers": Case({"layer_replication": [[1, 2], [0, 1]]}),
    "gaussian": Case({"init_lora_weights": "gaussian"}),
    "eva": Case({"init_lora_weights": "eva"}),
    "newer: orthogonal": Case({"init_lora_weights": "orthogonal"}),
    "newer: nora": Case({"init_lora_weights": "nora"}),
    "newer: mica": Case({"init_lora_weights": "mica", "target_modules": ["embed_tokens", "q_proj"]}),
    "newer: velora": Case({"velora_config": {"num_groups": 4}}),
    "newer: monteclora": Case({"monteclora_config": {"num_samples": 2, "buffer_size": 2}}),
    "newer: block-diagonal": Case(
        {"use_bdlora": {"target_modules_bd_a": ["o_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 2}}
        | {"target_modules": ["q_proj", "o_proj"]}
    ),
    "newer: qalora without gptq": Case({"use_qalora": True, "qalora_group_size": 8}),
    "newer: tied targets": Case({"target_modules": ["embed_tokens"], "ensure_weight_tying": True}, TIED),
    "newer: tied modules to save": Case({"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, TIED),
    "newer: trainable tokens": Case(TOKENS),
    "newer: trainable tokens, tied and scaled": Case(TOKENS, TIED | {"model_type": "gemma2"}),
    "newer: other trainable tokens in the head": Case(
        {"trainable_token_indices": {"embed_tokens": [101], "lm_head": [7, 103]}}, TIED, {"save_embedding_layers": True}
    ),
    "newer: added tokens as trl trains them": Case(
        {"trainable_token_indices": {"embed_tokens": NEW}, "modules_to_save": ["lm_head"]}, adds_tokens=True
    ),
    "newer: added tokens, tied": Case(
        {"trainable_token_indices": NEW}, TIED, {"save_embedding_layers": False}, adds_tokens=True
    ),
    "newer: experts": Case(EXPERTS, MOE, merges_only=True),
    "newer: transposed experts": Case(EXPERTS, GPT_OSS, merges_only=True),
    "newer: all-linear on experts": Case({}, MOE, merges_only=True),
    "newer: text-only on a multimodal base": Case(
        {"target_modules": ["q_proj", "up_proj", "lm_head"], **TOKENS}, build=qwen3_5
    ),
}
