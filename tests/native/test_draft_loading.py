"""What may be a draft model, and the memory that it takes."""

import pytest
import torch

from swiftlite import InvalidRequestError, UnsupportedError
from tests.native.test_cache_resizing import BLOCK_BYTES, CONTEXT, blocks_of, room_for, woken
from tests.native.test_overlap import native_of
from tests.support import drafts, models, oracle, reasoning
from tests.support.architectures import tiny_of
from tests.support.engines import request, rollout
from tests.support.memory import stub_memory


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_speculative_tokens": 3}, "needs a draft_model"),
        ({"draft_model": "./nowhere"}, "no such folder"),
    ],
)
def test_bad_options(load, options, message):
    with pytest.raises(InvalidRequestError, match=message):
        load(models.small(), **options)


def test_state_and_the_fallback_are_refused_by_name(load):
    hybrid = tiny_of("lfm2")
    with pytest.raises(UnsupportedError, match=r"draft_model, because Lfm2\w+ has recurrent"):
        load(hybrid, draft_model="self")
    with pytest.raises(UnsupportedError, match=r"draft_model Lfm2\w+, which has recurrent"):
        load(models.small(), draft_model=hybrid)
    with pytest.raises(UnsupportedError, match="cannot use draft_model, because Bloom"):
        load(tiny_of("bloom"), draft_model="self")


def test_folder_drafts_if_it_has_the_same_tokenizer(load, monkeypatch, reference, checkpoint, tmp_path):
    drafts.force(monkeypatch)
    engine = load(reference, draft_model=checkpoint, num_speculative_tokens=2)
    oracle.assert_matches(reference, engine.infer([request()], rollout(max_tokens=10)))
    assert (engine.stats().accepted_tokens, engine.stats().forward_passes) == (6, 4)
    reference.save_pretrained(tmp_path)
    reasoning.byte_tokenizer("").save_pretrained(tmp_path)
    with pytest.raises(InvalidRequestError, match="has another tokenizer"):
        load(reference, draft_model=str(tmp_path))


def test_kv_cache_bytes_hold_the_keys_of_both_models(load):
    draft = models.small(num_hidden_layers=1)
    engine = load(models.small(), draft_model=draft, kv_cache_bytes=30 * BLOCK_BYTES, max_model_len=CONTEXT)
    cache = native_of(engine).worker.cache
    assert blocks_of(engine) == 20
    assert sum(layer.nbytes for layer in (*cache.layers, *cache.draft.layers)) == 21 * 1.5 * BLOCK_BYTES
    engine.sleep()
    assert not cache.draft.layers


def test_wake_up_leaves_room_for_the_8_bit_copy(load, monkeypatch):
    model = models.small()
    layers = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    copy_bytes = sum(layer.weight.numel() + 4 * layer.out_features * -(-layer.in_features // 64) for layer in layers)
    stub_memory(monkeypatch, room_for(40) + copy_bytes)
    plain, drafting = (
        blocks_of(woken(load(model, max_model_len=CONTEXT, draft_model=each))) for each in (None, "self")
    )
    assert plain > drafting == 40
