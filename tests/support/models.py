"""Tiny random models, and a model whose weights spell out a script."""

import itertools
import os
from functools import cache

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tokenizer import cut_down, stand_in

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
FLAN = "google/flan-t5-small"

EOS = 2  # of SmolLM2's tokenizer, and also its pad id
CONTEXT = 4096
HEAD_DIM = 32  # a target whose engine has only one size may set it


@cache
def smol_tokenizer():
    """The tiny models' tokenizer: SmolLM2's, cut down to a few thousand tokens. The real model needs its own."""
    return stand_in() if "SWIFTLITE_TEST_DEVICE" in os.environ else cut_down(SMOL)


def encode(text):
    return smol_tokenizer().encode(text)


def tiny(model_type="llama", seed=0, **overrides):
    """Two layers, with weights large enough that a wrong key or position moves the logprobs far past 1e-4."""
    settings = {
        "vocab_size": len(smol_tokenizer()),
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": HEAD_DIM,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.15,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings | overrides)).eval()
    if not model.config.tie_word_embeddings:
        model.get_output_embeddings().weight.data[EOS] = 0  # so that a greedy answer goes on until it is stopped
    return model


def small(model_type="llama", seed=0, **overrides):
    """A `tiny()` with few ids, for tests that never tokenise and so can be quicker."""
    experts = {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 24} if "moe" in model_type else {}
    return tiny(model_type, seed, **{"vocab_size": 1024} | experts | overrides)


def with_lora(model, seed=0, **options):
    """B starts at zero in PEFT, which would hide an adapter that was dropped."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        wrapped = get_peft_model(
            model, LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear"} | options)
        )
        for parameter in wrapped.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return wrapped.eval()


@torch.no_grad()
def scripted(token_ids, **overrides):
    """A `tiny()` in which each of these distinct ids is all but surely followed by the next, on any backend."""
    assert len(set(token_ids[:-1])) == len(token_ids) - 1
    model = tiny(**overrides)
    for name, parameter in model.named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            parameter.zero_()
    for axis, (current, following) in enumerate(itertools.pairwise(token_ids)):
        model.model.embed_tokens.weight[current] = torch.eye(model.config.hidden_size)[axis]
        model.lm_head.weight[following, axis] = 4.0
    return model


def save(model, folder, **generation_defaults):
    model.save_pretrained(folder)
    smol_tokenizer().save_pretrained(folder)
    if generation_defaults:
        defaults = type(model.generation_config)(**{"eos_token_id": EOS} | generation_defaults)
        defaults.to_json_file(folder / "generation_config.json")
    return str(folder)


def random_ids(length, seed=0, vocab_size=1000):
    return torch.randint(20, vocab_size, (length,), generator=torch.Generator().manual_seed(seed)).tolist()
