"""Models whose attention has sinks, or keeps to chunks of the sequence."""

import pytest
import torch

from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.window import UNLIMITED
from swiftlite import UnsupportedError
from tests.native.test_architectures import family, load_native
from tests.support import models, oracle
from tests.support.architectures import tiny_of
from tests.support.engines import probe, rollout


def with_sinks():
    return tiny_of("granite_swa")


def with_chunks():
    return tiny_of("llama4_text", attn_temperature_tuning=False)


@torch.no_grad()
def shift_sinks_(model):
    for name, parameter in model.named_parameters():
        if name.endswith(".sinks"):
            parameter += torch.linspace(1, 3, len(parameter))
    return model


@pytest.mark.parametrize("make", [lambda: shift_sinks_(tiny_of("gpt_oss")), with_chunks], ids=["sinks", "chunks"])
@pytest.mark.parametrize("kernels", [True, False])
def test_against_the_oracle(load, captured, make, kernels):
    engine = load_native(load, model := make(), kernels=kernels, graphs=kernels, max_batch_tokens=29)
    captured.clear()
    oracle.assert_matches(model, engine.infer(family(), rollout(n=2, max_tokens=20)))
    assert any(graph.replays for graph in captured) == kernels
    ids = models.random_ids(70)
    assert engine.score([ids])[0] == pytest.approx(oracle.logprobs(model, ids[:1], ids[1:]).tolist(), abs=1e-4)


@pytest.mark.parametrize("share_weights", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["read in place", "converted"])
def test_graph_follows_the_sinks(start, captured, share_weights, dtype):
    model = with_sinks()
    for layer in model.model.layers:
        layer.self_attn.sinks.data = layer.self_attn.sinks.data.to(dtype)
    engine = start(model, share_weights=share_weights, pack_weights=False)
    before = probe(engine)
    engine.update_weights(shift_sinks_(model))
    oracle.assert_differs(model, before)
    oracle.assert_matches(model, probe(engine))
    assert len(captured) == 1


FAULTS = {
    "no sinks": lambda options: options._replace(sinks=None),
    "another head's sinks": lambda options: options._replace(sinks=options.sinks.flip(0)),
    "no chunks": lambda options: options._replace(window=options.window._replace(chunk=UNLIMITED)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_kernel_is_caught_on_random_numbers(load, monkeypatch, fault):
    attend = Kernels.attend
    monkeypatch.setattr(Kernels, "attend", lambda *given: attend(*given[:-1], FAULTS[fault](given[-1])))
    with pytest.raises(UnsupportedError, match="its attention differs"):
        load(with_sinks() if "sinks" in fault else with_chunks(), kernels=True)


@pytest.mark.parametrize("chunk", [24, None])
def test_queries_scaled_by_the_caches_length_are_right_in_a_batch(load, chunk):
    model = tiny_of("llama4_text", floor_scale=32, attn_scale=1.0, attention_chunk_size=chunk, layer_types=None)
    oracle.assert_matches(model, load(model).infer(family()[:1], rollout(n=2, max_tokens=4)))
