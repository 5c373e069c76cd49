"""The oracle here is transformers' own `generate`."""

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, GenerationMixin

from infer_engines.weights.modules import unwrap
from tests.support import models

PAD = 0
OPTIONS = {"kv_cache_bytes": 1 << 20, "kernels": False, "graphs": False}  # for a quick start


def batch(lengths=(9, 4, 6), side="left", seed=0):
    def padded(row, filler):
        padding = [filler] * (max(lengths) - len(row))
        return padding + row if side == "left" else row + padding

    rows = [models.random_ids(length, seed + index) for index, length in enumerate(lengths)]
    return {
        "input_ids": torch.tensor([padded(row, PAD) for row in rows]),
        "attention_mask": torch.tensor([padded([1] * len(row), 0) for row in rows]),
    }


def original(model, *args, **kwargs):
    return GenerationMixin.generate(unwrap(model), *args, **kwargs)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)  # also the shape, dtype and device


def assert_greedy_matches(model, oracle=None, **kwargs):
    kwargs = batch() | {"max_new_tokens": 4} | kwargs
    assert_same(output := model.generate(**kwargs), original(oracle or model, **kwargs))
    return output


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if "cannot serve" in record.getMessage()]


def tiny_t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2, "vocab_size": 1024}
    config = AutoConfig.for_model("t5", **sizes, decoder_start_token_id=PAD, initializer_factor=4.0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return AutoModelForSeq2SeqLM.from_config(config).eval()
