"""Which functions of transformers' recurrent layers get a kernel, and that the models' logits stay the same."""

import sys
from collections import Counter

import pytest
import torch

from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.recurrent import RecurrentKernels
from infer_engines.backends.native.recurrent import fusions
from infer_engines.weights.trees import mirror
from tests.support import oracle
from tests.support.architectures import tiny_of
from tests.support.engines import probe
from tests.support.recurrent import assert_same_logits

DELTA, CONVOLUTION, STATE_SPACE = KERNELS = "delta_rule_", "convolve_token_", "state_space_step_"


@pytest.fixture
def calls(monkeypatch):
    def counted(name, kernel):
        return lambda *arguments: calls.update([name]) or kernel(*arguments)

    calls = Counter()
    for name in KERNELS:
        monkeypatch.setattr(RecurrentKernels, name, counted(name, getattr(RecurrentKernels, name)))
    return calls


def kernels_used(model, calls):
    """How often each runs, in two chunks and two single tokens that give the model's own logits."""
    (on_cpu := fusions.fusions_on_cpu(Kernels(torch.float32))).use_in_(mirror(model))
    calls.clear()  # of the tests on random numbers
    assert_same_logits(model, on_cpu)
    return dict(calls)


@pytest.mark.parametrize(
    ("model_type", "expected"),
    [
        ("qwen3_5_text", {DELTA: 8, CONVOLUTION: 4}),
        ("kimi_linear", {DELTA: 8, CONVOLUTION: 4}),
        ("granitemoehybrid", {STATE_SPACE: 4, CONVOLUTION: 4}),
        ("lfm2", {CONVOLUTION: 4}),
        ("jamba", {CONVOLUTION: 4}),  # the first Mamba has a decay for each element of its state
    ],
)
def test_what_gets_a_kernel(calls, model_type, expected):
    assert kernels_used(tiny_of(model_type), calls) == expected


def test_engine_runs_them_on_its_pool_of_states_and_in_graphs(start, captured, calls):
    engine = start(model := tiny_of("qwen3_5_text"), kernels=True)
    calls.clear()
    oracle.assert_matches(model, probe(engine))
    assert calls.keys() == {DELTA, CONVOLUTION}
    assert any(graph.replays for graph in captured)


def test_heads_that_a_kernel_cannot_take(calls):
    assert kernels_used(tiny_of("qwen3_5_text", linear_value_head_dim=24), calls) == {CONVOLUTION: 4}


def test_lookalike_keeps_its_own_code(calls, monkeypatch):
    source = sys.modules[type(model := tiny_of("qwen3_5_text")).__module__]
    l2norm = source.l2norm
    monkeypatch.setattr(source, "l2norm", lambda x, dim, eps: l2norm(x, dim, 10 * eps))
    assert kernels_used(model, calls) == {CONVOLUTION: 4}


@pytest.mark.parametrize(
    ("name", "model_type"), [(DELTA, "qwen3_5_text"), (CONVOLUTION, "lfm2"), (STATE_SPACE, "granitemoehybrid")]
)
def test_kernel_that_leaves_its_state_behind_is_dropped(calls, monkeypatch, name, model_type):
    kernel = getattr(RecurrentKernels, name)
    monkeypatch.setattr(RecurrentKernels, name, lambda self, state, *others: kernel(self, state.clone(), *others))
    assert name not in kernels_used(tiny_of(model_type), calls)


def test_kernels_pass_their_tests_in_bfloat16(calls):
    view = mirror(tiny_of("qwen3_5_text").bfloat16())
    fusions.fusions_on_cpu(Kernels(torch.bfloat16)).use_in_(view)
    calls.clear()
    with torch.no_grad():
        view(torch.tensor([[5]]), past_key_values=view(torch.tensor([[3, 4]]), use_cache=True).past_key_values)
    assert calls == {DELTA: 4, CONVOLUTION: 2}


def test_fla_keeps_its_place_on_cuda(monkeypatch, tmp_path):
    (tmp_path / "fla.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert fusions.fusions_on_cuda() is None
