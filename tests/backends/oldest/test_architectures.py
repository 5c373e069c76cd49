"""On the oldest transformers that the native backend takes, each model runs on it or else falls back, and is right."""

import peft
import pytest
import torch
import transformers

from swiftlite import RequestConfig
from tests.native.test_architectures import ARCHITECTURES, family
from tests.support import models, oracle, rope
from tests.support.engines import request, rollout

# There, GPT-2 does not pass keywords on to its attention, and Gemma 2's own SDPA leaves out the soft cap that we apply.
FALL_BACK = {"gpt2", "gemma2"}


@pytest.mark.parametrize("model_type", ARCHITECTURES)
@pytest.mark.parametrize("kernels", [None, False])
def test_tiny_models(load, model_type, kernels):
    model = models.small(model_type, **ARCHITECTURES[model_type])
    engine = load(model, share_weights=kernels is None, kernels=kernels)
    assert engine.backend_name == ("transformers" if model_type in FALL_BACK else "native")
    oracle.assert_matches(model, engine.infer(family(), rollout(n=2, max_tokens=20)))


@pytest.mark.parametrize("model_type", ["phi3", "llama"])
def test_answer_crosses_the_original_context_of_longrope(load, model_type):
    engine = load(model := rope.longrope(model_type), max_model_len=rope.CONTEXT)
    beams = RequestConfig(num_beams=2, n=2, max_tokens=6, ignore_eos=True, logprobs=True)
    responses = engine.infer([request(30)] * 2, [beams, rollout(max_tokens=6)])
    assert [each.token_ids for each in responses[0].choices] == rope.search(model, request(30).token_ids, 6, width=2)
    rope.assert_matches(model, responses)


def test_these_are_the_versions_that_run():
    assert [each.__version__.partition("+")[0] for each in (torch, transformers, peft)] == ["2.5.0", "4.53.0", "0.14.0"]
