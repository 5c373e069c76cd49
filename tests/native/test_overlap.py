"""A step that is launched before the last one's ids are read changes when the device works, and nothing else."""

import copy
import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE
from infer_engines.backends.native.blocks import BlockAllocator
from infer_engines.backends.native.scheduler import Scheduler, Sequence
from infer_engines.backends.native.worker import ModelWorker
from infer_engines.engine.loop import EngineLoop
from infer_engines.sampling.sampler import Sampler
from swiftlite import AdapterRequest, EngineError, InferRequest, RequestConfig
from tests.native.test_cache_resizing import CONTEXT, memory, parallel_kernels, woken  # noqa: F401
from tests.support import models, oracle
from tests.support.architectures import tiny_of
from tests.support.engines import ENDLESS, assert_idle, ids_of, paused, request, rollout
from tests.support.routing import assert_recorded
from tests.support.updates import assert_versions_are_true

SMALL = {"max_model_len": 96, "max_num_seqs": 6, "max_batch_tokens": 24, "share_weights": False}
KINDS = {  # each with a cache of about ten blocks
    "dense": (models.small, 160_000),
    "moe": (lambda: models.small("qwen3_moe"), 160_000),
    "windows": (lambda: tiny_of("mistral"), 260_000),
    "hybrid": (lambda: tiny_of("qwen3_5"), 320_000),
}


def native_of(engine):
    return engine.core.backend.native


def after(monkeypatch, owner, name, action):
    """Calls `action` with a method's arguments, once the method has returned."""
    method = getattr(owner, name)

    def followed(*arguments):
        result = method(*arguments)
        action(*arguments)
        return result

    monkeypatch.setattr(owner, name, followed)


def texts_of(responses):
    return [[*each.prompt_token_ids, *choice.token_ids] for each in responses for choice in each.choices]


def endings_of(responses):
    return [(choice.token_ids, choice.text, choice.finish_reason) for each in responses for choice in each.choices]


class SimulatedDevice:
    """Keeps the time of a host and of a device with a queue. The work itself is real, and done at once."""

    def __init__(self):
        self.now = self.free_at = self.busy = 0
        self._ready_at = {}

    def watch_steps(self, monkeypatch):
        after(monkeypatch, Scheduler, "schedule", lambda *_: self.spend(host=1))
        after(monkeypatch, ModelWorker, "execute", lambda *_: self.spend(host=2, device=11))
        after(monkeypatch, Sampler, "launch", lambda *_: self.spend(host=1))
        after(monkeypatch, EngineLoop, "_take", lambda *_: self.spend(host=5))

    def watch_downloads(self, monkeypatch):
        after(monkeypatch, devices.Download, "__init__", self.note)
        after(monkeypatch, devices.Download, "wait", self.wait_for)

    def spend(self, host, device=0):
        self.now += host
        if device:
            self.free_at, self.busy = max(self.free_at, self.now) + device, self.busy + device

    def note(self, download, tensor):
        self._ready_at[download] = self.free_at

    def wait_for(self, download):
        self.now = max(self.now, self._ready_at.pop(download))


def test_device_is_kept_busy_while_requests_come_and_go(load):
    model = models.small()
    model.generation_config.no_repeat_ngram_size = 2  # whose processor needs each id on the host
    requests = [request(10 + seed, seed) for seed in range(6)]
    configs = [RequestConfig(n=2, max_tokens=12 + 3 * seed, temperature=1, seed=seed) for seed in range(6)]
    idle, answers = {}, {}
    for overlap in (False, True):
        engine = load(model, overlap=overlap, max_num_seqs=4)
        with pytest.MonkeyPatch.context() as patch:
            device = SimulatedDevice()
            device.watch_steps(patch)
            device.watch_downloads(patch)
            answers[overlap] = ids_of(engine.infer(requests, configs))
        idle[overlap] = 1 - device.busy / device.free_at
    assert answers[True] == answers[False]
    assert idle[True] < 0.05
    assert idle[False] > 0.4


@pytest.mark.parametrize("kind", KINDS)
def test_every_ending_gives_the_serial_answer_and_leaves_a_true_prefix_cache(load, monkeypatch, kind):
    build, cache_bytes = KINDS[kind]
    rng, model, stem = random.Random(0), build(), models.random_ids(40)
    requests = [InferRequest(token_ids=stem[: rng.randint(1, 40)]) for _ in range(9)]
    endings = [{}, {"stop_token_ids": range(100, 180)}, {"stop": ["e ", "s "], "repetition_penalty": 1.5}]
    common = {"return_routed_experts": kind == "moe"}
    configs = [
        rollout(n=rng.randint(1, 4), max_tokens=rng.randint(1, 36), seed=seed, **common | endings[seed % 3])
        for seed in range(9)
    ]
    expected = load(model, max_model_len=96).infer(requests, configs)
    assert {reason for *_, reason in endings_of(expected)} == {"stop", "length"}

    engine, published = load(model, overlap=True, kv_cache_bytes=cache_bytes, **SMALL), set()
    after(monkeypatch, BlockAllocator, "publish", lambda allocator, block, block_hash: published.add(block_hash))
    responses = engine.infer(requests, configs)
    assert endings_of(responses) == endings_of(expected)
    assert engine.stats().preemptions > 0
    job = SimpleNamespace(adapter=None, wants_routing=kind == "moe")
    sequences = [Sequence(text, 0, job) for text in texts_of(responses)]
    assert published <= {each.hash_of(end + 1, BLOCK_SIZE) for each in sequences for end in range(len(each.token_ids))}
    if kind == "moe":
        assert_recorded(model, responses)
    assert_idle(engine)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_next_turn_goes_on_from_the_stop_id(load, kind):
    model = KINDS[kind][0]()
    engine = load(model, overlap=True, share_weights=False)
    [[answer]] = ids_of(engine.infer([request(26)], rollout()))
    for length in (6, 7):  # the stop id fills a block, and then begins one
        engine.flush_cache()
        [text] = texts_of(engine.infer([request(26)], rollout(stop_token_ids=[answer[length - 1]])))
        [later] = engine.infer([InferRequest(token_ids=[*text, 7, 8])], rollout())
        assert later.usage.cached_tokens == (26 + length if kind == "hybrid" else 32)
        oracle.assert_matches(model, [later])


def test_each_pass_of_a_step_gets_its_own_ids(load, threads):
    model = models.small()
    engine, sources = load(model, overlap=True, share_weights=False), {None: model}
    for seed, name in enumerate("ab"):
        sources[name] = models.with_lora(copy.deepcopy(model), seed)
        engine.update_weights(sources[name], adapter=name)
    with paused(engine, "wait"):  # so that they start together
        streams = {
            name: engine.stream(request(9), rollout(n=2), adapter_request=name and AdapterRequest(name))
            for name in sources
        }
        scores = threads.submit(engine.score, [text := models.random_ids(30)])
    for name, stream in streams.items():
        parts = [part for chunk in stream for part in chunk.choices if part.index == 1]
        expected = oracle.logprobs(sources[name], request(9).token_ids, [part.token_ids[0] for part in parts])
        assert [part.token_logprobs[0] for part in parts] == pytest.approx(expected.tolist(), abs=oracle.TOLERANCE)
    assert scores.result()[0] == pytest.approx(oracle.logprobs(model, text[:1], text[1:]).tolist(), abs=1e-4)


def test_token_that_is_in_flight_at_an_update_has_the_old_version(load):
    model = models.tiny()
    assert_versions_are_true(load(model, overlap=True, share_weights=False), model)


@pytest.mark.parametrize("ending", ["stop_token_ids", "stop"])
def test_nan_past_the_end_of_a_sample_fails_nobody(load, ending):
    model = models.tiny()
    [plain] = load(model).infer([request()], rollout(n=2))
    last = plain.choices[0].token_ids[3]
    model.model.embed_tokens.weight.data[last] = torch.nan
    config = rollout(n=2, **{ending: [models.smol_tokenizer().decode(last) if ending == "stop" else last]})
    [[stopped, other]] = ids_of(load(model, overlap=True).infer([request()], config))
    assert (stopped, other) == (plain.choices[0].token_ids[:4], plain.choices[1].token_ids)


@pytest.mark.parametrize(("owner", "name"), [(ModelWorker, "execute"), (Sampler, "read")])
def test_error_comes_after_the_tokens_before_it_and_leaves_nothing_cached(load, monkeypatch, owner, name):
    def fail_the_fourth(*_):
        if next(calls) == 3:
            raise RuntimeError("a fault of the device")

    model, calls, chunks = models.small(), itertools.count(), []
    engine = load(model, overlap=True, share_weights=False)
    after(monkeypatch, owner, name, fail_the_fourth)
    with pytest.raises(EngineError, match="a fault of the device"):
        chunks.extend(engine.stream(request(29), ENDLESS))
    assert len(chunks) == 3
    [response] = engine.infer([request(29)], rollout())
    assert response.usage.cached_tokens == 0
    oracle.assert_matches(model, [response])


def test_optimiser_step_finds_nothing_in_flight(load):
    model = models.small()
    engine = load(model, overlap=True)
    next(stream := engine.stream(request(), ENDLESS))
    optimizer, unread = torch.optim.SGD(model.parameters()), []
    optimizer.register_step_pre_hook(lambda *_: unread.append(native_of(engine)._unread))
    optimizer.step()
    assert unread == [[]]
    with pytest.raises(EngineError, match="an optimiser stepped"):
        list(stream)


@pytest.mark.usefixtures("memory")
def test_cache_shrinks_under_a_step_in_flight(load, monkeypatch):
    """The longest sequence's stop id would not have fitted in the smaller cache."""
    model, config = models.small("qwen3_moe"), rollout(return_routed_experts=True)
    native = native_of(engine := woken(load(model, overlap=True, share_weights=False, max_model_len=CONTEXT)))
    requests = [request(62), request(20, seed=1)]
    [[answer], _] = ids_of(engine.infer(requests, config))
    steps = itertools.count()
    monkeypatch.setattr(type(native.worker.budget), "blocks_beside_trainer", lambda budget: 4)
    after(monkeypatch, native, "step", lambda: next(steps) == 2 and native.shrink_cache())
    responses = engine.infer(requests, replace(config, stop_token_ids=[answer[2]]))
    assert (engine.stats().kv_blocks_total, ids_of(responses)[0]) == (4, [answer[:3]])
    oracle.assert_matches(model, responses)
    assert_recorded(model, responses)
