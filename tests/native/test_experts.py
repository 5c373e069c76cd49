"""Which experts modules get the C kernel, and that it follows their weights."""

import peft
import pytest

from infer_engines.backends.native.cpu.kernels import Kernels
from tests.support import oracle
from tests.support.architectures import tiny_of
from tests.support.engines import probe


@pytest.fixture
def calls(monkeypatch):
    calls, experts = [], Kernels.experts
    monkeypatch.setattr(Kernels, "experts", lambda *arguments: calls.append(1) or experts(*arguments))
    return calls


def moe(seed=0, **changes):
    return tiny_of("qwen3_moe", seed, num_hidden_layers=2, **changes)


@pytest.mark.parametrize("shares", [False, True])
def test_graphs_follow_updates(start, captured, calls, shares):
    model = moe()
    model.set_experts_implementation("eager")  # whose own code no graph could replay
    engine = start(model, share_weights=shares, kernels=True)
    oracle.assert_matches(model, probe(engine))
    model.load_state_dict(moe(seed=1).state_dict())
    engine.update_weights(model)
    oracle.assert_matches(model, probe(engine))
    assert calls
    assert any(graph.replays for graph in captured)


def test_shared_lora_on_the_experts(start):
    config = peft.LoraConfig(
        target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
    )
    tuned = peft.get_peft_model(moe(), config).eval()
    oracle.assert_matches(tuned, probe(start(tuned, share_weights=True, kernels=True, graphs=None)))


def clamped(self, gate_up):
    gate, up = gate_up.chunk(2, -1)
    return self.act_fn(gate.clamp(max=100)) * up


def swapped(self, gate_up):
    up, gate = gate_up.chunk(2, -1)
    return self.act_fn(gate) * up


@pytest.mark.parametrize("apply_gate", [clamped, swapped])
def test_lookalike_keeps_its_own_code(load, calls, monkeypatch, apply_gate):
    model = moe()
    monkeypatch.setattr(type(model.model.layers[0].mlp.experts), "_apply_gate", apply_gate)
    oracle.assert_matches(model, probe(load(model, kernels=True)))
    assert not calls


def test_width_that_the_kernel_cannot_take(load, calls):
    oracle.assert_matches(model := moe(moe_intermediate_size=24), probe(load(model, kernels=True)))
    assert not calls


def test_wrong_kernel_is_caught_at_load(load, monkeypatch, caplog):
    experts = Kernels.experts
    monkeypatch.setattr(Kernels, "experts", lambda self, x, chosen, *rest: experts(self, x, chosen.flip(1), *rest))
    oracle.assert_matches(model := moe(), probe(load(model)))
    assert "runs as with kernels=False" in caplog.text
