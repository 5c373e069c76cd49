"""The 8-bit copy computes what transformers does with the same rounded weights."""

import copy

import pytest
import torch
from transformers.pytorch_utils import Conv1D

from infer_engines.backends.native.graphs.runner import StepLimits
from infer_engines.backends.native.runner import inference_on
from infer_engines.backends.native.speculation.int8 import Int8Weights
from infer_engines.backends.native.startup import self_test
from infer_engines.backends.native.startup.kernel_selection import KernelSelection, select_kernels
from infer_engines.backends.native.startup.verdicts import MismatchError
from infer_engines.errors import UnsupportedError
from infer_engines.models.info import describe
from infer_engines.models.local import LocalModel
from tests.support import models

CPU = torch.device("cpu")
MODELS = {
    "llama": lambda: models.small(tie_word_embeddings=False, attention_bias=True),
    "lora": lambda: models.with_lora(models.small(tie_word_embeddings=False)),
    "gpt2": lambda: models.small("gpt2", tie_word_embeddings=False),
    "moe": lambda: models.small("qwen3_moe", tie_word_embeddings=False, moe_intermediate_size=32),
}


def local(module):
    return LocalModel(module.eval(), CPU, torch.float32, shared=True)


@torch.no_grad()
def rounded(module):
    module = copy.deepcopy(module)
    for name, layer in module.named_modules():
        is_linear = type(layer) in (torch.nn.Linear, Conv1D) and "lora_" not in name
        for weight in layer.parameters(recurse=False):
            if weight.ndim == 3 or (is_linear and weight.ndim == 2):
                for group in (weight.T if type(layer) is Conv1D else weight).split(64, -1):
                    step = group.abs().amax(-1, keepdim=True) / 127
                    group.copy_((group / step).round() * step)
    return module


@pytest.mark.parametrize("name", MODELS)
def test_copy_is_the_rounded_model_and_follows_it_in_place(name):
    model = local(module := MODELS[name]())
    info = describe(name, model.view(), models.smol_tokenizer(), None, None)
    shapes, _ = self_test.inspect_model(model, info)
    switches = {"kernels": True, "graphs": True, "pack_weights": False}
    weights = Int8Weights(model, select_kernels(model, info, shapes, None, switches))
    weights.quantize()
    assert weights.nbytes == sum(tensor.nbytes for each in weights._copies.values() for tensor in each)
    view = weights.selection.prepare_(model.view())
    runner = weights.selection.runner(self_test.small_cache(shapes, None, CPU), StepLimits(20, 20, 20))

    def compare(expected):
        with inference_on(CPU):
            self_test.compare_logits(runner, view, local(expected), info)

    compare(rounded(module))
    with pytest.raises(MismatchError):
        compare(module)
    with torch.no_grad():
        module.get_output_embeddings().weight.neg_()
    with pytest.raises(MismatchError):
        compare(rounded(module))
    weights.quantize()
    compare(rounded(module))
    assert runner.replays


def test_it_needs_kernels():
    with pytest.raises(UnsupportedError, match="needs the C or Triton kernels"):
        Int8Weights(local(models.small()), KernelSelection())
