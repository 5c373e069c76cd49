"""Checkpoints as ms-swift saves them, and the oracle for one that it trained on a quantised base."""

import json
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import models

QLORA = {"quant_method": "bnb", "quant_bits": 4, "bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}


def save_arguments(folder, **saved):
    Path(folder, "args.json").write_text(json.dumps({"swift_version": "4.6.0", **saved}))


def save_adapter(folder, base, seed=0, **saved):
    """Gives the adapter on the unquantised `models.tiny()`."""
    tuned = models.with_lora(models.tiny(), seed)
    tuned.save_pretrained(folder)
    save_arguments(folder, model=base, **saved)
    return tuned


def quantised(base, adapter, bits=4):
    """Outside training mode, bitsandbytes repacks 4-bit weights on some CPUs, for a kernel in bfloat16."""
    config = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_compute_dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(base, quantization_config=config, device_map="cpu")
    return PeftModel.from_pretrained(model, adapter).train(bits == 4)
