"""Whatever is drafted, the answer is that of plain decoding."""

import copy
import itertools
import random
from types import SimpleNamespace

import pytest
import torch

from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.executor import ModelExecutor
from infer_engines.backends.native.scheduler import Sequence
from infer_engines.backends.native.speculation.drafts import SelfDraft
from infer_engines.backends.native.speculation.int8 import Int8Weights
from infer_engines.backends.native.speculation.policy import DraftPolicy
from infer_engines.backends.native.worker import ModelWorker
from swiftlite import AdapterRequest, EngineError, InferRequest, RequestConfig
from tests.native.test_cache_resizing import CONTEXT, memory, parallel_kernels, woken  # noqa: F401
from tests.native.test_overlap import KINDS, SMALL, after, endings_of, native_of, texts_of
from tests.support import drafts, models, oracle, vision
from tests.support.engines import ENDLESS, assert_idle, ids_of, paused, request, rollout
from tests.support.routing import assert_recorded
from tests.support.updates import assert_versions_are_true

SELF = {"draft_model": "self"}


@pytest.fixture(autouse=True)
def drafting(monkeypatch, caplog):
    drafts.force(monkeypatch)
    yield
    assert not [record for record in caplog.get_records("call") if "without its drafts" in record.message]


def rate_of(engine, work):
    """What `work` returns, and the acceptance rate meanwhile."""
    before, result, stats = engine.stats(), work(), engine.stats()
    return result, (stats.accepted_tokens - before.accepted_tokens) / (stats.draft_tokens - before.draft_tokens)


def assert_same(responses, expected):
    assert endings_of(responses) == endings_of(expected)
    for ours, theirs in zip(responses, expected, strict=True):
        for one, other in zip(ours.choices, theirs.choices, strict=True):
            assert one.token_logprobs == pytest.approx(other.token_logprobs, abs=oracle.TOLERANCE)
            assert (one.sampling_mask, one.forced) == (other.sampling_mask, other.forced)


@pytest.mark.parametrize(
    ("kind", "draft", "options"),
    [
        ("dense", "copy", {"overlap": True, "kernels": False}),
        ("moe", "self", {"overlap": True}),
        ("windows", "self", {"graphs": False}),
        ("windows", "copy", {}),
    ],
)
def test_crowded_engine_gives_the_plain_answers_and_caches_no_wrong_draft(load, monkeypatch, kind, draft, options):
    build, cache_bytes = KINDS[kind]
    rng, model, stem = random.Random(0), build(), models.random_ids(40)
    requests = [InferRequest(token_ids=stem[: rng.randint(1, 40)]) for _ in range(6)]
    endings = [{}, {"stop_token_ids": range(100, 180)}, {"stop": ["e ", "s "], "repetition_penalty": 1.5}]
    common = {"return_routed_experts": kind == "moe"}
    configs = [
        rollout(n=rng.randint(1, 4), max_tokens=rng.randint(20, 40), seed=seed, **common | endings[seed % 3])
        for seed in range(6)
    ]
    expected = load(model, max_model_len=96).infer(requests, configs)
    job = SimpleNamespace(adapter=None, wants_routing=kind == "moe")
    sequences = [Sequence(text, 0, job) for text in texts_of(expected)]
    prefixes = {each.hash_of(end + 1, BLOCK_SIZE) for each in sequences for end in range(len(each.token_ids))}

    source, cache_bytes = ("self", cache_bytes) if draft == "self" else (model, 2 * cache_bytes)
    engine, published = load(model, draft_model=source, kv_cache_bytes=cache_bytes, **SMALL | options), set()
    after(monkeypatch, BlockAllocator, "publish", lambda allocator, block, block_hash: published.add(block_hash))
    drafts.force(monkeypatch, [7, 2, 0, 0, 7, 7, 1])
    rates, misses = {}, []
    monkeypatch.setattr(DraftPolicy, "note_drafts", lambda _, checked, right: misses.append(checked - right))
    for quality in ("bad", "mixed", "good"):
        misses.clear()
        with pytest.MonkeyPatch.context() as patch:
            drafts.spoil(patch, drafts.WRONG[quality])
            responses, rates[quality] = rate_of(engine, lambda: engine.infer(requests, configs))
        assert_same(responses, expected)
        if kind == "moe":
            assert_recorded(model, responses)
        assert_idle(engine)
    assert rates["bad"] < 0.05 < 0.2 < rates["mixed"] < rates["good"] - 0.1
    assert rates["good"] > 0.7
    assert draft == "self" or not any(misses)
    assert engine.stats().preemptions > 0
    assert published <= prefixes
    if window := native_of(engine).scheduler.window:
        assert window.allocator.available == window.allocator.num_blocks


@pytest.mark.parametrize(
    ("kind", "draft", "dtype"),
    [("dense", "self", torch.float32), ("moe", "self", torch.bfloat16), ("windows", "copy", torch.bfloat16)],
)
def test_deterministic_engine_gives_the_same_bits_with_and_without_drafts(load, kind, draft, dtype):
    model = KINDS[kind][0]().to(dtype)
    requests = [request(5), request(30, seed=1)]
    configs = [rollout(n=2, max_tokens=30, top_logprobs=2), rollout(max_tokens=20, top_p=0.9, frequency_penalty=0.5)]
    expected = load(model, deterministic=True).infer(requests, configs)
    engine = load(model, deterministic=True, draft_model="self" if draft == "self" else model)
    for share in drafts.WRONG.values():
        with pytest.MonkeyPatch.context() as patch:
            drafts.spoil(patch, share)
            responses, rate = rate_of(engine, lambda: engine.infer(requests, configs))
        assert [each.choices for each in responses] == [each.choices for each in expected]
        assert (rate > 0.6) == (not share)


@pytest.mark.parametrize("quality", drafts.WRONG)
def test_next_turn_reuses_the_blocks_that_drafts_filled(load, monkeypatch, quality):
    drafts.spoil(monkeypatch, drafts.WRONG[quality])
    engine = load(model := models.small(), share_weights=False, graphs=True, max_num_seqs=1, **SELF)
    [text] = texts_of(engine.infer([request(10)], rollout(max_tokens=60)))
    stats = engine.stats()
    assert stats.graph_replays == stats.forward_passes - 1  # all but the prefill
    assert stats.forward_passes + stats.accepted_tokens == 60
    [later] = engine.infer([InferRequest(token_ids=text)], rollout())
    assert later.usage.cached_tokens == 64
    oracle.assert_matches(model, [later])


def test_drafts_follow_each_setting_and_leave_the_sample_alone(load):
    """The draft is an exact copy, so it is wrong only if it draws in another way."""
    model = models.tiny()
    model.generation_config.no_repeat_ngram_size = 2
    few = dict.fromkeys(range(300, 306), 8.0)
    configs = [
        rollout(max_tokens=24, **settings)
        for settings in (
            {"temperature": 0, "top_logprobs": 2},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.9, "return_sampling_mask": True},
            {"logit_bias": few, "frequency_penalty": 1.0, "presence_penalty": 0.5, "repetition_penalty": 1.3, "n": 2},
            {"logit_bias": few, "stop_token_ids": [*few], "min_tokens": 11},
            {"regex": r"([a-f]{3}-[0-9]{2} ){4}", "ignore_eos": False},
        )
    ]
    configs.append(RequestConfig(max_tokens=24, temperature=0, logit_bias=few, logprobs=True))
    requests = [*(request(9, seed) for seed in range(len(configs))), InferRequest(prompt="Why?\n<think>\n")]
    configs.append(rollout(max_tokens=24, max_reasoning_tokens=5, split_reasoning=True))
    expected, engine = load(model).infer(requests, configs), load(model, draft_model=model)
    for quality, share in drafts.WRONG.items():
        with pytest.MonkeyPatch.context() as patch:
            drafts.spoil(patch, share)
            responses, rate = rate_of(engine, lambda: engine.infer(requests, configs))
        assert_same(responses, expected)
        assert (rate == 1) == (quality == "good")


def test_stream_can_be_aborted_in_the_middle_of_a_round(load, monkeypatch):
    drafts.spoil(monkeypatch, 0.1)
    [[answer]] = ids_of(load(model := models.small()).infer([request()], rollout(max_tokens=40)))
    native = native_of(engine := load(model, **SELF))
    steps = itertools.count()
    after(monkeypatch, native, "step", lambda: next(steps) >= 12 and native._round and engine.abort("first"))
    with paused(engine, "wait"):  # so that they start together
        streams = [engine.stream(request(request_id=name), rollout(max_tokens=40)) for name in ("first", "second")]
    aborted, whole = ([each for chunk in stream for each in chunk.choices[0].token_ids] for stream in streams)
    assert (whole, aborted) == (answer, answer[: len(aborted)])
    assert 12 < len(aborted) < 40
    assert_idle(engine)


@pytest.mark.parametrize("overlap", [False, True])
def test_no_logits_outlive_an_update(load, overlap):
    model = models.tiny()
    engine = load(model, overlap=overlap, share_weights=False, **SELF)
    assert_versions_are_true(engine, model)
    assert engine.stats().accepted_tokens


@pytest.mark.parametrize("captures_ahead", [False, True])
def test_own_draft_follows_updates_and_sleep(start, captured, monkeypatch, captures_ahead):
    """Graphs are captured ahead on CUDA, where none may be captured in a step."""
    monkeypatch.setattr(ModelExecutor, "_captures_ahead", captures_ahead)
    limits = {"max_num_seqs": 1, "max_model_len": 64, "num_speculative_tokens": 3}
    engine = start(models.small(), share_weights=False, **SELF | limits)
    for level in (0, 1, 2):
        if level:
            engine.sleep(level)
            assert native_of(engine)._draft.absent_bytes > 0
            engine.wake_up()
        engine.update_weights(model := models.small(seed=level + 1))
        captured.clear()
        responses, rate = rate_of(engine, lambda: engine.infer([request()], rollout(max_tokens=30)))
        oracle.assert_matches(model, responses)
        assert rate > 0.7
        assert not (captures_ahead and captured)


def test_shared_weights_are_quantized_again_only_when_acceptance_falls(load, monkeypatch):
    engine, copies = load(model := models.small(), **SELF), []
    after(monkeypatch, Int8Weights, "quantize", copies.append)
    config = rollout(max_tokens=60, logit_bias={300: 100})  # on which any draft is right
    for _ in range(2):
        engine.infer([request()], config)
    assert not copies
    model.load_state_dict(models.small(seed=1).state_dict())
    responses, rate = rate_of(engine, lambda: engine.infer([request()], rollout(max_tokens=150)))
    oracle.assert_matches(model, responses)
    assert len(copies) == 1
    assert rate > 0.5


def test_copy_follows_new_parameters_over_the_same_memory(load):
    """The model's graphs hold for them, and the draft's would read copies that have been freed."""
    engine = load(model := models.small("qwen3_moe", moe_intermediate_size=32), graphs=True, **SELF)
    engine.infer([request()], rollout())
    model.load_state_dict(model.state_dict(), assign=True)
    model.load_state_dict(models.small("qwen3_moe", seed=1, moe_intermediate_size=32).state_dict())
    responses, rate = rate_of(engine, lambda: engine.infer([request()], rollout(max_tokens=60, temperature=0)))
    oracle.assert_matches(model, responses)
    assert rate > 0.5


def test_each_adapter_drafts_with_its_own_lora(load):
    def answers(engine):
        with paused(engine, "wait"):  # so that they start together
            streams = [
                engine.stream(
                    request(9), rollout(max_tokens=12, seed=seed), adapter_request=name and AdapterRequest(name)
                )
                for seed, name in enumerate(("a", None, "b", "a"))
            ]
        return [[chunk.choices[0].token_ids for chunk in stream] for stream in streams]

    model = models.small()
    plain, engine = (load(model, share_weights=False, **options) for options in ({}, SELF))
    for seed, share in enumerate((1, 0.3, 0)):
        for each, name in itertools.product((plain, engine), "ab"):
            each.update_weights(models.with_lora(copy.deepcopy(model), seed + 3 * ord(name)), adapter=name)
        with pytest.MonkeyPatch.context() as patch:
            drafts.spoil(patch, share)
            found, rate = rate_of(engine, lambda: answers(engine))
        assert found == answers(plain)
        assert (rate > 0.7) == (not share)


@pytest.mark.parametrize("draft", ["self", "smaller"])
def test_images(load, draft):
    """The smaller model has no image token, and a context that ends in the middle of the answers."""
    model, processor = vision.tiny_vlm("qwen2_vl")
    chats = [vision.chat([vision.picture(1), "What is this?"]), vision.chat(["Only text"])]
    requests, config = [*map(InferRequest, chats)], rollout(n=2, max_tokens=16)
    expected = load(model, tokenizer=processor).infer(requests, config)
    context = len(expected[0].prompt_token_ids) + 8
    source = "self" if draft == "self" else models.small("gpt2", max_position_embeddings=context, head_dim=16)
    engine = load(model, tokenizer=processor, draft_model=source)
    for share in drafts.WRONG.values():
        with pytest.MonkeyPatch.context() as patch:
            drafts.spoil(patch, share)
            responses, rate = rate_of(engine, lambda: engine.infer(requests, config))
        assert_same(responses, expected)
        assert (rate > 0.7) == (draft == "self" and not share)


def test_smaller_model_catches_up_in_chunks_once_for_a_group_and_again_after_sleep(load, monkeypatch):
    engine, chunks, steps = load(model := models.small(), draft_model=model, max_batch_tokens=24), [], []
    native = native_of(engine)
    after(monkeypatch, native._draft._executor, "execute", lambda _, spans, step: chunks.append(step.tokens))
    after(monkeypatch, native, "step", lambda: steps.append(sum(chunks) - sum(steps)))
    drafts.force(monkeypatch, [0, 3, 7])
    for _ in range(2):
        before = sum(chunks)
        responses, rate = rate_of(engine, lambda: engine.infer([request(80)], rollout(n=3, max_tokens=12)))
        oracle.assert_matches(model, responses)
        assert rate == 1
        assert 80 <= sum(chunks) - before < 120
        engine.sleep(2)
        engine.wake_up()
        engine.update_weights(model)
    assert max(steps) == 24  # a new request waits for no more


def test_smaller_model_catches_up_again_after_an_error(load, monkeypatch, caplog):
    def fail_once(*_):
        patch.undo()
        raise torch.OutOfMemoryError

    engine = load(model := models.small(), draft_model=model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native_of(engine)._draft._executor, "execute", fail_once)
        _, rate = rate_of(engine, lambda: engine.infer([request(80, seed=7)], rollout(max_tokens=20, temperature=0)))
    assert rate == 1
    assert "OutOfMemoryError" in caplog.text
    caplog.clear()


def test_smaller_model_forgets_the_keys_of_its_wrong_drafts(load, monkeypatch):
    rows = itertools.count()
    drafts.force(monkeypatch, [7, 0, 0, 0])
    drafts.spoil(monkeypatch, 1, lambda logits: -10 * logits if next(rows) < 7 else logits)
    engine = load(model := models.small(), draft_model=model, graphs=False)
    engine.infer([request(4)], rollout(max_tokens=40, temperature=0))
    assert engine.stats().draft_tokens - engine.stats().accepted_tokens == 7


def test_draft_that_gives_nan_fails_nobody(load, monkeypatch):
    broken = copy.deepcopy(model := models.small())
    broken.model.embed_tokens.weight.data[request().token_ids[3]] = torch.nan
    engine = load(model, draft_model=broken)
    oracle.assert_matches(model, engine.infer([request()], rollout(max_tokens=20)))
    assert engine.stats().draft_tokens == 0
    assert native_of(engine).policy.acceptance < 0.1


def test_nan_after_a_wrong_draft_fails_nobody(load, monkeypatch):
    model = models.small()
    expected = load(model).infer([request()], rollout(n=2))
    model.model.embed_tokens.weight.data[999] = torch.nan
    drafts.spoil(monkeypatch, 0.3, lambda logits: logits.index_fill(0, torch.tensor(999), 100))
    assert_same(load(model, **SELF).infer([request()], rollout(n=2)), expected)


def test_nan_past_a_stop_string_fails_nobody_when_drafting_begins_there(load, monkeypatch):
    """With overlap, the token that completes the stop string is still unread then."""
    model = models.tiny()
    [[first, other]] = ids_of(load(model).infer([request()], rollout(n=2)))
    model.model.embed_tokens.weight.data[first[3]] = torch.nan
    engine = load(model, overlap=True, **SELF)
    drafts.force(monkeypatch, [0, 0, 0, 0, 3, 3])
    config = rollout(n=2, stop=[models.smol_tokenizer().decode(first[3])])
    assert ids_of(engine.infer([request()], config)) == [[first[:4], other]]
    assert engine.stats().accepted_tokens


def test_error_of_the_draft_is_a_warning_and_one_of_the_model_is_a_failure(load, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("a fault of the device")

    engine = load(model := models.small(), share_weights=False, **SELF)
    with pytest.MonkeyPatch.context() as patch:
        after(patch, SelfDraft, "next_logits", fail)
        oracle.assert_matches(model, engine.infer([request(12)], rollout()))
    assert caplog.text.count("without its drafts, which failed: RuntimeError: a fault of the device") == 1
    caplog.clear()
    calls = itertools.count()
    after(monkeypatch, ModelWorker, "execute", lambda *_: next(calls) in (2, 3) and fail())
    with pytest.raises(EngineError, match="a fault of the device"):
        engine.infer([request(29)], ENDLESS)
    [response] = engine.infer([request(29)], rollout())
    assert response.usage.cached_tokens == 0
    oracle.assert_matches(model, [response])
    assert_idle(engine)


@pytest.mark.usefixtures("memory")
def test_cache_shrinks_in_the_middle_of_a_round(load, monkeypatch):
    model = models.small()
    native = native_of(engine := woken(load(model, draft_model=model, share_weights=False, max_model_len=CONTEXT)))
    steps = itertools.count()
    monkeypatch.setattr(type(native.worker.budget), "blocks_beside_trainer", lambda budget: 4)
    after(monkeypatch, native, "step", lambda: next(steps) == 3 and native._round and native.shrink_cache())
    oracle.assert_matches(model, engine.infer([request(20), request(12, seed=1)], rollout(max_tokens=20)))
    assert engine.stats().kv_blocks_total == native.worker.cache.draft.num_blocks == 4
    assert_idle(engine)
