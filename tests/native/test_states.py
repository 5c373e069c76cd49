"""Models that keep a state beside the KV cache: recurrent mixers, and attention that paging cannot serve."""

import copy
import random
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model

from infer_engines.backends.native.state.cache import StateCache
from swiftlite import AdapterRequest, InferRequest, InvalidRequestError
from tests.support import models, oracle
from tests.support.architectures import tiny_of
from tests.support.engines import assert_idle, probe, request, rollout
from tests.support.memory import stub_memory

# Gated delta nets, Mamba-2 beside attention in one layer, and an indexer beside delta nets and n-gram embeddings. The
# bytes are those of about ten blocks and their states, so that sequences are preempted and snapshots are evicted.
SMALL_CACHES = [
    ("qwen3_5", {}, 320_000),
    ("falcon_h1", {"mamba_d_state": 4}, 320_000),
    ("qwen4_moe", {"ple_layer_ids": [1], "ngram_vocab_size_base": 64, "eos_token_id": 2}, 600_000),
]


@pytest.fixture(autouse=True)
def parallel_kernels():
    """Unlike the other tests here, these run on one thread, since no kernel is under test."""


@pytest.fixture
def start(load):
    def start(model, **options):
        engine = load(model, tokenizer=models.smol_tokenizer(), **options)
        assert engine.backend_name == "native"
        return engine

    return start


def native_of(engine):
    return engine.core.backend.native


def count_tokens(engine, monkeypatch):
    """The list to which each forward pass adds its number of tokens."""
    worker, counts = native_of(engine).worker, []
    execute = worker.execute

    def counted(adapter, spans, step):
        counts.append(sum(span.end - span.start for span in spans))
        return execute(adapter, spans, step)

    monkeypatch.setattr(worker, "execute", counted)
    return counts


def assert_scores_match(engine, model, token_ids, start):
    expected = oracle.logprobs(model, token_ids[:start], token_ids[start:]).tolist()
    assert engine.score([token_ids], start=start)[0] == pytest.approx(expected, abs=oracle.TOLERANCE)


@pytest.mark.parametrize("seed", range(len(SMALL_CACHES)), ids=[case[0] for case in SMALL_CACHES])
def test_random_run_of_requests_aborts_preemptions_updates_and_sleep(start, seed):
    model_type, changes, cache_bytes = SMALL_CACHES[seed]
    rng, build = random.Random(seed), partial(tiny_of, model_type, **changes)
    limits = {"max_model_len": 96, "max_num_seqs": 6, "max_batch_tokens": [13, 64][seed % 2]}
    engine = start(model := build(), share_weights=False, kv_cache_bytes=cache_bytes, **limits)
    texts, cached = [models.random_ids(50)], 0
    for number in range(4):
        if number == 2:
            engine.sleep()
            engine.wake_up()
        elif number == 3:
            engine.update_weights(model := build(seed=1))
        prompts = [[*text[: rng.choice([rng.randint(1, 20), 56])], number] for text in rng.choices(texts, k=4)]
        requests = [InferRequest(token_ids=prompt, request_id=str(index)) for index, prompt in enumerate(prompts)]
        lengths = [rng.randint(1, 12) if number else 36 for _ in prompts]  # the first ones outgrow the cache
        configs = [rollout(n=rng.randint(1, 3), max_tokens=length, seed=rng.randrange(99)) for length in lengths]
        aborted = engine.stream(
            InferRequest(token_ids=rng.choice(prompts), request_id="aborted"), rollout(n=2, max_tokens=30)
        )
        next(aborted)
        finished = engine.infer_iter(requests, configs)
        responses = [next(finished)]
        engine.abort("aborted")
        responses = [*responses, *finished]
        list(aborted)
        oracle.assert_matches(model, responses)
        texts = [texts[0], *(each.prompt_token_ids + each.choices[0].token_ids for each in responses)]
        assert_scores_match(engine, model, texts[-1], rng.randrange(1, len(texts[-1])))
        cached += sum(each.usage.cached_tokens for each in responses)
    assert (engine.stats().preemptions > 0, cached > 0) == (True, True)
    assert_idle(engine)


@pytest.mark.parametrize("length", [1, 5, 32, 100])
def test_group_prefills_its_prompt_once(start, monkeypatch, length):
    engine = start(model := tiny_of("qwen3_5"), max_batch_tokens=40)
    tokens = count_tokens(engine, monkeypatch)
    oracle.assert_matches(model, engine.infer([request(length)] * 2, rollout(n=3, max_tokens=2)))
    assert sum(tokens) == length + 6


@pytest.mark.parametrize("model_type", ["qwen3_5", "deepseek_v32"])
def test_system_prompt_and_earlier_turns_come_from_snapshots(start, model_type):
    engine = start(model := tiny_of(model_type), share_weights=False)

    def ask(*prompts):
        responses = engine.infer([InferRequest(token_ids=prompt) for prompt in prompts], rollout(max_tokens=9))
        oracle.assert_matches(model, responses)
        return responses, [response.usage.cached_tokens for response in responses]

    prompts = [models.random_ids(50) + models.random_ids(20, seed) for seed in range(1, 5)]
    responses, cached = ask(*prompts)
    assert cached == [0, 0, 48, 48]  # the second shows where they part
    next_turn = [*prompts[0], *responses[0].choices[0].token_ids, 7, 8]
    assert ask(next_turn, [*next_turn[:-1], 9], prompts[1])[1] == [78, 80, 64]
    engine.flush_cache()
    assert ask(next_turn)[1] == [0]


def test_graphs_pad_and_are_captured_without_advancing_a_state(start, captured):
    engine = start(model := tiny_of("qwen3_5"), graphs=True)
    captured.clear()
    configs = [rollout(n=n, max_tokens=tokens) for n, tokens in [(2, 4), (1, 12), (2, 8)]]
    oracle.assert_matches(model, engine.infer([request(5, seed) for seed in range(3)], configs))
    assert [graph.replays for graph in captured] == [3, 4, 4]
    engine.sleep()
    engine.wake_up()
    oracle.assert_matches(model, probe(engine))


def test_graphs_that_are_captured_ahead_leave_running_states_alone(start, captured, as_on_a_gpu):
    engine = start(model := tiny_of("qwen3_5"), share_weights=False, graphs=True, max_num_seqs=4)
    worker = native_of(engine).worker
    execute, passes = worker.execute, []

    def recapturing(*arguments):
        passes.append(len(captured))
        if len(passes) == 3:
            worker.runner.release_weights()
            worker.capture_graphs()
        return execute(*arguments)

    worker.execute = recapturing
    oracle.assert_matches(model, engine.infer([request(5)], rollout(n=3)))
    assert passes[-1] == passes[0] + 3


def test_graphs_that_went_with_a_shrunk_cache_are_captured_while_the_trainer_waits(
    start, captured, as_on_a_gpu, monkeypatch
):
    stub_memory(monkeypatch, 2**23)
    engine = start(model := tiny_of("qwen3_5"), share_weights=False, graphs=True, max_num_seqs=2, max_model_len=64)
    engine.sleep()
    engine.wake_up()
    captured.clear()
    model(torch.tensor([[1, 2]]))
    assert len(captured) == 2
    oracle.assert_matches(model, engine.infer([request(5)], rollout(n=2, max_tokens=3)))
    assert [graph.replays for graph in captured] == [2, 0]


@pytest.mark.parametrize("model_type", ["qwen3_5", "deepseek_v32"])
def test_adapters_and_the_base_run_side_by_side(start, tmp_path, model_type):
    model = tiny_of(model_type)
    targets = ["in_proj_qkv", "out_proj", "q_b_proj", "o_proj"]
    tuned = get_peft_model(copy.deepcopy(model), LoraConfig(target_modules=targets, init_lora_weights=False)).eval()
    tuned.save_pretrained(tmp_path)
    engine, adapter = start(model, share_weights=False), AdapterRequest("tuned", tmp_path)
    streams = [
        engine.stream(request(40), rollout(n=3, max_tokens=40), adapter_request=each) for each in (adapter, None)
    ]
    for stream, expected in zip(streams, (tuned, model), strict=True):
        parts = [part for chunk in stream for part in chunk.choices if part.index == 2]
        found = torch.tensor([logprob for part in parts for logprob in part.token_logprobs])
        token_ids = [token_id for part in parts for token_id in part.token_ids]
        assert (found - oracle.logprobs(expected, request(40).token_ids, token_ids)).abs().max() < oracle.TOLERANCE


@pytest.mark.parametrize("model_type", ["qwen3_5", "mamba2"])
def test_states_count_in_the_budget(start, model_type):
    model = tiny_of(model_type)
    engine = start(model, kv_cache_bytes=(budget := 2**19), max_model_len=128)
    cache = native_of(engine).worker.cache
    layers = [layer[:-16] for layer in cache.layers]  # without the spare block
    assert budget / 3 < sum(tensor.nbytes for tensor in (*layers, *cache.states.pool.values())) <= budget
    oracle.assert_matches(model, engine.infer([request(20)], rollout(n=cache.states.rows + 1, max_tokens=3)))
    with pytest.raises(InvalidRequestError, match="two recurrent states"):
        start(model, kv_cache_bytes=3 * cache.states.layout.bytes_per_sequence, max_model_len=16)


def test_unpaged_layers_of_all_sequences_and_snapshots_stay_within_the_budget(start, monkeypatch):
    engine = start(model := tiny_of("deepseek_v32"), kv_cache_bytes=(budget := 2**19), max_model_len=128)
    states, end, held = native_of(engine).worker.cache.states, StateCache.end, []

    def measured(cache, spans):
        end(cache, spans)
        lengths = [owner.cache.get_seq_length() for owner in cache._owners if owner and owner.cache]
        held.append(sum(lengths) * states.layout.bytes_per_token)

    monkeypatch.setattr(StateCache, "end", measured)
    oracle.assert_matches(model, engine.infer([request(60)], rollout(n=12, max_tokens=20)))
    assert budget / 2 < max(held) <= budget


@pytest.mark.parametrize("broken", ["_copy_rows", "move_to_front"])
def test_self_test_sends_a_wrong_state_to_the_fallback(load, monkeypatch, caplog, broken):
    def swap(cache, *_):
        for tensor in cache.pool.values():
            tensor[:2] = tensor[[1, 0]]

    monkeypatch.setattr(StateCache, broken, swap if broken == "move_to_front" else lambda *_: None)
    engine = load(model := tiny_of("qwen3_5"), tokenizer=models.smol_tokenizer())
    assert engine.backend_name == "transformers"
    assert "gives other logits" in caplog.text
    oracle.assert_matches(model, probe(engine))
