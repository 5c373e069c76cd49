"""The gated delta rule under Triton's interpreter."""

import pytest
import torch

from infer_engines.backends.native.cuda import delta_rule
from infer_engines.backends.native.recurrent.fusions import fusions_on_cuda
from infer_engines.weights.trees import mirror
from tests.support import recurrent
from tests.support.architectures import tiny_of


@pytest.mark.parametrize(
    ("dtype", "by_channel"), [(torch.float32, False), (torch.float32, True), (torch.float16, False)]
)
@pytest.mark.parametrize("sizes", recurrent.SIZES, ids=str)
def test_against_float64(sizes, dtype, by_channel):
    recurrent.assert_follows_delta_rule(delta_rule.delta_rule_, sizes, dtype, by_channel)


def test_in_a_model(monkeypatch):
    calls, kernel = [], delta_rule.delta_rule_
    monkeypatch.setattr(delta_rule, "delta_rule_", lambda *arguments: calls.append(1) or kernel(*arguments))
    (fusions := fusions_on_cuda()).use_in_(mirror(model := tiny_of("qwen3_5_text")))
    calls.clear()  # of the tests on random numbers
    recurrent.assert_same_logits(model, fusions)
    assert len(calls) == 8
