"""Tiny vision-language models with Qwen's own special ids, which ms-swift's templates have built in."""

from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = {151643: "<|endoftext|>", 151644: "<|im_start|>", 151645: "<|im_end|>", 151652: "<|vision_start|>"}
SPECIAL |= {151653: "<|vision_end|>", 151655: "<|image_pad|>", 151656: "<|video_pad|>"}
IDS = {"vision_start_token_id": 151652, "vision_end_token_id": 151653}
IDS |= {"image_token_id": 151655, "video_token_id": 151656}
TEXT = {"vocab_size": max(SPECIAL) + 1, "eos_token_id": 151645, "pad_token_id": 151643, "initializer_range": 0.15}
TEXT |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 1024}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
TEXT |= {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}}
VISION = {
    "qwen2_vl": {"embed_dim": 32, "mlp_ratio": 1, "patch_size": 14},
    "qwen3_vl": {"out_hidden_size": 32, "intermediate_size": 32, "deepstack_visual_indexes": [0], "patch_size": 16},
}


@cache
def _tokenizer():
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(f"e{n}" for n in range(256, TEXT["vocab_size"]))]
    bare = Tokenizer(models.BPE({SPECIAL.get(n, word): n for n, word in enumerate(words)}, []))
    bare.pre_tokenizer, bare.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    bare.add_special_tokens(list(SPECIAL.values()))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bare, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )


def save_qwen(kind, folder):
    vision = {"depth": 2, "hidden_size": 32, "num_heads": 2, "initializer_range": 0.15} | VISION[kind]
    config = transformers.AutoConfig.for_model(kind, text_config=TEXT, vision_config=vision, **IDS)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    images = transformers.Qwen2VLImageProcessor(min_pixels=1024, max_pixels=20_000, patch_size=vision["patch_size"])
    family = "Qwen2VL" if kind == "qwen2_vl" else "Qwen3VL"
    videos = getattr(transformers, f"{family}VideoProcessor")()
    getattr(transformers, f"{family}Processor")(images, _tokenizer(), videos).save_pretrained(folder)
    return str(Path(folder).resolve())
