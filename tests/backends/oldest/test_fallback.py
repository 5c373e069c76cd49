"""What the default backend does on a transformers that is too old for it."""

import peft
import pytest
import torch
import transformers

from swiftlite import RequestConfig, UnsupportedError
from tests.support import oracle, rope
from tests.support.engines import probe, request, rollout

REASON = "needs transformers 4.53 or later for paged attention, not 4.49.0"


def test_it_says_why_and_runs_through_generate(load, checkpoint, reference, caplog):
    engine = load(checkpoint)
    assert f"{REASON}, so it runs through model.generate" in caplog.text
    assert engine.backend_name == "transformers"
    oracle.assert_matches(reference, probe(engine))


def test_option_of_the_native_backend_is_refused(load, checkpoint):
    with pytest.raises(UnsupportedError, match=f"kv_cache_bytes.*{REASON}"):
        load(checkpoint, kv_cache_bytes=2**20)


def test_beam_search_is_refused(load, checkpoint):
    with pytest.raises(UnsupportedError, match=r"transformers before 4\.50 with num_beams"):
        load(checkpoint).infer([request()], RequestConfig(num_beams=2, max_tokens=2))


def test_answer_crosses_the_original_context_of_longrope(load):
    engine = load(model := rope.longrope(), max_model_len=rope.CONTEXT)
    rope.assert_matches(model, engine.infer([request(length) for length in (5, 30, 40)], rollout(max_tokens=6)))


def test_dynamic_rope_forgets_a_longer_input(load):
    oracle.logits(trainer := rope.dynamic(), request(90).token_ids, [0])
    engine = load(trainer, max_model_len=rope.CONTEXT)
    rope.assert_matches(rope.dynamic(), engine.infer([request(60), request(40)], rollout(max_tokens=1)))


def test_these_are_the_versions_that_run():
    assert [each.__version__.partition("+")[0] for each in (torch, transformers, peft)] == ["2.5.0", "4.49.0", "0.14.0"]
