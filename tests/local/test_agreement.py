"""Models whose `generate` in transformers disagrees with their own forward pass."""

import pytest
import torch

from infer_engines.backends.transformers import agreement
from swiftlite import RequestConfig, UnsupportedError
from tests.support import oracle, rope
from tests.support.architectures import WINDOW, tiny_of
from tests.support.engines import ids_of, request, rollout

REQUESTS = [request(5), request(30, seed=1), request(30, seed=2)]


# Positions that start at the pad id, a window that only the cache has, and a cache that fails.
@pytest.mark.parametrize("model_type", ["roberta", "moshi", "xlstm"])
def test_runs_without_a_cache(load, caplog, model_type):
    engine = load(model := tiny_of(model_type), "transformers")
    oracle.assert_matches(model, engine.infer(REQUESTS, rollout(max_tokens=4)))
    beams = engine.infer([request(30)], RequestConfig(num_beams=2, n=2, max_tokens=3, ignore_eos=True))
    assert ids_of(beams) == [rope.search(model, request(30).token_ids, 3, 2)]
    assert caplog.text.count("so it runs without a cache") == 1


@pytest.mark.parametrize(("model_type", "changes"), [("bert", {"is_decoder": False}), ("doge", {})])
def test_model_that_is_not_causal_gives_no_logprobs(load, model_type, changes):
    engine = load(tiny_of(model_type, **changes), "transformers")
    with pytest.raises(UnsupportedError, match="lets later tokens change"):
        engine.infer(REQUESTS, rollout())
    with pytest.raises(UnsupportedError, match="lets later tokens change"):
        engine.score([[5, 6, 7]])
    assert engine.infer([request(5)], RequestConfig(max_tokens=3, ignore_eos=True))[0].usage.completion_tokens == 3


def test_trial_that_runs_out_of_memory_is_not_taken_for_passed(load, monkeypatch):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("out of memory")

    monkeypatch.setattr(agreement, "_forward", out_of_memory)
    with pytest.raises(RuntimeError, match="out of memory"):
        load(tiny_of("roberta"), "transformers")


def test_window_that_no_request_can_pass_does_not_count(load, caplog):
    engine = load(model := tiny_of("doge"), "transformers", max_model_len=WINDOW)
    oracle.assert_matches(model, engine.infer([request(15)], rollout()))
    assert "without a cache" not in caplog.text


@pytest.mark.parametrize("model_type", ["llama", "gemma3_text", "qwen3_moe"])
def test_rounding_is_no_disagreement(load, caplog, model_type):
    load(tiny_of(model_type).to(torch.bfloat16), "transformers").infer([request(5)], rollout(max_tokens=2))
    assert "without a cache" not in caplog.text


@pytest.mark.parametrize("backend", ["native", "transformers"])
@pytest.mark.parametrize(
    ("model_type", "changes"), [("nemotron_h", {}), ("falcon_h1", {"ssm_multipliers": [1.0, 1.0, 1.0, 1.0, 0.5]})]
)
def test_decoding_keeps_to_the_time_step_limit(load, caplog, backend, model_type, changes):
    model = tiny_of(model_type, time_step_limit=(0.02, 0.05), **changes)
    engine = load(model, backend, **{"graphs": True} if backend == "native" else {})
    oracle.assert_matches(model, engine.infer([request(9)], rollout(n=2)))
    assert (engine.backend_name, "without a cache" in caplog.text) == (backend, False)
