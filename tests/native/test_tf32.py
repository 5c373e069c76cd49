"""The self-test beside a trainer that has lowered the precision of float32 matmuls."""

import pytest
import torch

from infer_engines.backends.native.attention.reference import ReferenceAttention
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.startup import attention_checks, self_test, verdicts
from swiftlite import UnsupportedError
from tests.support import models, oracle
from tests.support.engines import probe
from tests.support.tf32 import tf32

CPU = torch.device("cpu")


def test_precision_is_measured():
    assert verdicts.matmul_precision(CPU, torch.float32) == "float32"
    with tf32():
        assert verdicts.matmul_precision(CPU, torch.float32) == "tf32"
        assert verdicts.matmul_precision(CPU, torch.bfloat16) == "16 bits"


def test_engine_keeps_its_kernels_and_graphs(start, captured, as_on_a_gpu):
    model = models.small(num_hidden_layers=3)
    with tf32():
        engine = start(model, kernels=True)
        responses = probe(engine)
    assert engine.backend_name == "native"
    assert sum(graph.replays for graph in captured) == 3
    assert oracle.TOLERANCE < oracle.gaps(model, responses).max() < 0.05


def test_float32s_tolerances_would_refuse_both(load, monkeypatch, as_on_a_gpu):
    for module in (self_test, attention_checks):
        monkeypatch.setattr(module, "matmul_precision", lambda device, dtype: "float32")
    with tf32():
        assert load(models.small(num_hidden_layers=3)).backend_name == "transformers"
        with pytest.raises(UnsupportedError, match="its attention differs"):
            load(models.small(num_hidden_layers=1, initializer_range=0.01), kernels=True)


@pytest.mark.parametrize("fault", [{"scaling": 0.9 * models.HEAD_DIM**-0.5}, {"sliding_window": 8}], ids=str)
def test_wrong_paged_attention_still_fails(load, monkeypatch, caplog, fault):
    attend = ReferenceAttention.attend
    monkeypatch.setattr(ReferenceAttention, "attend", lambda *given: attend(*given[:-1], given[-1] | fault))
    with tf32():
        assert load(models.small()).backend_name == "transformers"
    assert "gives other logits with paged attention" in caplog.text


@pytest.mark.parametrize(("window_error", "scale_error"), [(1, 1.0), (0, 1.02)])
def test_wrong_kernel_still_fails(load, monkeypatch, window_error, scale_error):
    def wrong(*given, attend=Kernels.attend):
        *others, options = given
        window = options.window._replace(sliding=options.window.sliding - window_error)
        return attend(*others, options._replace(window=window, scale=options.scale * scale_error))

    monkeypatch.setattr(Kernels, "attend", wrong)
    with tf32(), pytest.raises(UnsupportedError, match="its attention differs"):
        load(models.small(), kernels=True)


@pytest.mark.parametrize("precision", ["high", "medium"])
def test_trainers_setting_holds_in_every_matmul(load, monkeypatch, precision):
    """On a CPU with bfloat16 instructions, `medium` really does round."""

    def linear(*operands, linear=torch.nn.functional.linear, **named):
        seen.add((torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32))
        return linear(*operands, **named)

    seen = set()
    monkeypatch.setattr(torch.nn.functional, "linear", linear)
    torch.set_float32_matmul_precision(precision)
    try:
        assert load(models.small(), kernels=True, graphs=True).backend_name == "native"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {(precision, True)}
