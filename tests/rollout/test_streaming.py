"""`rollout.stream_batches`. A wrapper decides where an answer is interrupted, so that no test depends on timing."""

import asyncio
import contextlib
import copy
import itertools
import threading
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

from swiftlite import (
    AdapterRequest,
    Capability,
    InferRequest,
    InvalidRequestError,
    UnsupportedError,
    load_engine,
    rollout,
)
from swiftlite.server.models import Model
from tests.rollout import test_images
from tests.support import models, oracle, vision
from tests.support.engines import assert_idle, load_of, request, wait_until
from tests.support.engines import rollout as config
from tests.support.servers import served

WITH_ANOTHER_SAMPLER = frozenset(Capability) - {Capability.REASONING_BUDGET}


class Stalling:
    """A prompt in `stalls` gets that many tokens from the real engine, and then waits for an abort, once."""

    def __init__(self, engine, stalls):
        self._engine, self._stalls = engine, {tuple(prompt.token_ids): tokens for prompt, tokens in stalls}
        self._aborts, self._stalled, self._expected = {}, 0, len(stalls)

    def __getattr__(self, name):
        return getattr(self._engine, name)

    async def infer_async(self, request, config, **options):
        if (tokens := self._stalls.pop(tuple(request.token_ids), None)) is None:
            while self._stalled < self._expected:
                await asyncio.sleep(0.001)
            return await self._engine.infer_async(request, config, **options)
        aborted = self._aborts[request.request_id] = threading.Event()
        response = await self._engine.infer_async(request, replace(config, max_tokens=tokens, min_tokens=0), **options)
        self._stalled += 1
        while not aborted.is_set():
            await asyncio.sleep(0.001)
        return interrupted(response)

    def abort(self, request_id):
        self._aborts.get(request_id, threading.Event()).set()
        self._engine.abort(request_id)


class Choppy(Stalling):
    """Every request is aborted after `tokens` tokens."""

    def __init__(self, engine, tokens):
        super().__init__(engine, [])
        self._tokens = tokens

    async def infer_async(self, request, config, **options):
        if config.max_tokens <= self._tokens:
            return await self._engine.infer_async(request, config, **options)
        short = replace(config, max_tokens=self._tokens, min_tokens=min(config.min_tokens, self._tokens))
        return interrupted(await self._engine.infer_async(request, short, **options))


def interrupted(response):
    cut = [
        replace(each, finish_reason="abort") if each.finish_reason == "length" else each for each in response.choices
    ]
    return replace(response, choices=cut)


@pytest.fixture(scope="module")
def engine():
    with load_engine(models.small(), tokenizer=models.smol_tokenizer(), device="cpu", share_weights=False) as engine:
        yield engine


def prompts(count=None):
    return (request(5 + seed % 3, seed) for seed in itertools.islice(itertools.count(), count))


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for parameter in model.parameters():
        parameter.grad = torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    optimizer.step()


def assert_each_token_is_its_versions(batch, snapshots):
    for row in batch:
        prompt, sampled = row.prompt_ids[row.prompt_mask == 1].tolist(), row.completion_mask == 1
        answer, versions = row.completion_ids[sampled].tolist(), row.weight_versions[sampled]
        assert prompt == request(5 + row.group.item() % 3, row.group.item()).token_ids
        for version in versions.unique().tolist():
            gaps = (oracle.logprobs(snapshots[version], prompt, answer) - row.logprobs[sampled]).abs()
            assert gaps[versions == version].max() < oracle.TOLERANCE
            assert (versions == version).all() or gaps[versions != version].max() > 100 * oracle.TOLERANCE


def run(engine, model, batches, max_staleness, versions_per_step=1, in_flight="abort"):
    snapshots, yielded = {0: copy.deepcopy(model)}, []
    for batch in batches:
        assert engine.weight_version - batch.weight_versions[batch.completion_mask == 1].min() <= max_staleness
        assert_each_token_is_its_versions(batch, snapshots)
        yielded.append(batch)
        if engine.shares_weights:
            assert_idle(engine)
        train(model)
        report = engine.update_weights(model, in_flight=in_flight, version=engine.weight_version + versions_per_step)
        snapshots[report.version] = copy.deepcopy(model)
    return yielded


@pytest.mark.parametrize(
    ("shared", "max_staleness", "in_flight"),
    [(True, 0, "wait"), (True, 1, "wait"), (False, 0, "wait"), (False, 1, "abort"), (False, 2, "wait")],
)
def test_each_prompt_is_yielded_or_rejected_once_with_its_versions_logprobs(load, shared, max_staleness, in_flight):
    model, rejected = models.small(), []
    engine = load(model, share_weights=shared)

    def keep(group):
        if group.rewards[0] % 3:
            return True
        rejected.append(group.group[0].item())
        return False

    varied = config(n=2, max_tokens=30, stop_token_ids=range(100, 220))
    options = {"reward": lambda prompt, group: group.group, "keep": keep, "max_staleness": max_staleness}
    batches = rollout.stream_batches(engine, prompts(11), varied, groups=2, **options)
    batches = run(engine, model, batches, max_staleness, in_flight=in_flight)
    joined = rollout.RolloutBatch.cat(batches)
    assert [*map(len, batches)] == [4, 4, 4, 2]
    assert sorted(rejected) == [0, 3, 6, 9]
    assert sorted(joined.group.tolist()) == sorted([1, 2, 4, 5, 7, 8, 10] * 2)
    assert torch.equal(joined.rewards, joined.group.float())
    assert "abort" not in joined.finish_reasons


@pytest.mark.parametrize(("versions_per_step", "expected"), [(1, [0] * 3 + [1] * 5), (2, [2] * 8)])
def test_unfinished_answer_resumes_unless_it_is_too_stale(load, versions_per_step, expected):
    model = models.small()
    engine = Stalling(load(model, share_weights=True), [(next(prompts()), 3)])
    batches = rollout.stream_batches(engine, prompts(2), config(n=2), groups=1, max_staleness=1)
    first, second = run(engine, model, batches, 1, versions_per_step)
    assert (first.group.tolist(), second.group.tolist()) == ([1, 1], [0, 0])
    assert second.weight_versions.tolist() == [expected] * 2


@pytest.mark.parametrize("in_flight", ["wait", "abort"])
def test_remote_engine(load, in_flight):
    model, varied = models.small(), config(n=2, max_tokens=30, stop_token_ids=range(100, 220))
    with (
        served(load(models.small(), share_weights=False), admin_key="key") as server,
        load_engine(server.url, "remote", admin_key="key") as engine,
    ):
        batches = rollout.stream_batches(engine, prompts(4), varied, groups=1, max_staleness=1)
        batches = run(engine, model, batches, 1, in_flight=in_flight)
    assert sorted(batch.group[0].item() for batch in batches) == [0, 1, 2, 3]


def test_long_prompt_starts_again_only_once(load):
    class Slow(Stalling):
        async def infer_async(self, request, config, **options):
            if is_start := request.token_ids == long.token_ids:
                attempts.append(engine.weight_version)
            if request.token_ids[:5] != long.token_ids:
                config = replace(config, max_tokens=1)
            elif is_start or len(attempts) == 1:
                self._stalls[tuple(request.token_ids)] = 1
                self._expected += 1
            return await super().infer_async(request, config, **options)

    model, long, attempts = models.small(), next(prompts()), []
    engine = Slow(load(model, share_weights=True), [])
    batches = rollout.stream_batches(engine, prompts(), config(max_tokens=40), groups=1, max_staleness=1)
    yielded = run(engine, model, itertools.islice(batches, 4), 1)
    batches.close()
    assert attempts == [0, 2]
    assert [batch.group.item() for batch in yielded] == [1, 2, 3, 0]
    assert yielded[-1].weight_versions.tolist() == [[2] + [3] * 39]


def test_after_a_restart_batches_wait_for_other_long_groups(load):
    class Slow(Stalling):
        async def infer_async(self, request, config, **options):
            index = known.index(tuple(request.token_ids[:5]))
            if is_start := len(request.token_ids) == 5 + index % 3:
                starts.append(index)
            if index not in (0, 4):
                config = replace(config, max_tokens=1)
            elif is_start or (index == 0 and starts.count(0) == 1):
                self._stalls[tuple(request.token_ids)] = 1
                self._expected += 1
            return await super().infer_async(request, config, **options)

    model, known, starts = models.small(), [tuple(each.token_ids[:5]) for each in prompts(7)], []
    engine = Slow(load(model, share_weights=True), [])
    batches = rollout.stream_batches(engine, prompts(7), config(max_tokens=40), groups=1, max_staleness=1)
    assert [batch.group.item() for batch in run(engine, model, batches, 1)] == [1, 2, 3, 0, 4, 5, 6]
    assert sorted(starts) == [0, 0, 1, 2, 3, 4, 5, 6]


def test_shared_weights_age_without_an_update(load):
    model = models.small()
    engine = Stalling(load(model, share_weights=True), [(each, 3) for each in prompts(1)])
    batches = rollout.stream_batches(engine, prompts(3), config(), groups=1, max_staleness=1, keep=lambda group: True)
    next(batches)
    stalled = next(prompts()).token_ids
    real = engine.infer_async

    async def never_resuming(request, config, **options):
        if request.token_ids[: len(stalled)] == stalled and request.token_ids != stalled:
            engine._stalls[tuple(request.token_ids)] = 1
        return await real(request, config, **options)

    engine.infer_async = never_resuming
    for _ in range(2):
        train(model)
        last = next(batches)
    assert last.group.tolist() == [0]
    assert_each_token_is_its_versions(last, {0: model})
    batches.close()


@pytest.mark.parametrize("in_flight", ["wait", "abort", "keep"])
def test_private_weights_generate_across_an_update(load, in_flight):
    class Uneven(Stalling):
        async def infer_async(self, request, config, **options):
            is_short = len(request.token_ids) != 6  # so all but the second prompt, until that resumes
            return await self._engine.infer_async(request, replace(config, max_tokens=1) if is_short else config)

    def passes():
        return engine.stats().forward_passes

    snapshots = {0: models.small(), 1: models.small(seed=1)}
    engine = load(snapshots[0], share_weights=False)
    endless = config(max_tokens=4000)
    batches = rollout.stream_batches(Uneven(engine, []), prompts(2), endless, groups=1, max_staleness=1)
    next(batches)
    at_yield = passes()
    wait_until(lambda: passes() > at_yield + 3)
    engine.update_weights(snapshots[1], in_flight=in_flight)
    assert load_of(engine) == (in_flight == "keep")
    at_update = passes()
    wait_until(lambda: in_flight != "keep" or passes() > at_update + 3)
    engine.abort()  # after which `Uneven` cuts the rest short
    [batch] = batches
    assert batch.weight_versions[0].unique_consecutive().tolist() == [0, 1]
    if in_flight != "keep":
        assert_each_token_is_its_versions(batch, snapshots)


@pytest.mark.parametrize("presence_penalty", [0, 1])
def test_update_waits_for_other_requests_and_for_answers_that_cannot_resume(load, presence_penalty):
    class Uneven(Stalling):
        async def infer_async(self, request, config, **options):
            is_first = len(request.token_ids) == 5
            return await self._engine.infer_async(request, replace(config, max_tokens=1) if is_first else config)

    engine = load(model := models.small(), share_weights=False)
    settings = config(max_tokens=100, presence_penalty=presence_penalty)
    uneven = Uneven(engine, [])
    uneven.capabilities = WITH_ANOTHER_SAMPLER
    batches = rollout.stream_batches(uneven, prompts(2), settings, groups=1, max_staleness=1)
    next(batches)
    stream = engine.stream(request(), settings)
    engine.update_weights(model)
    assert [*stream][-1].choices[0].finish_reason == "length"
    assert [batch.completion_mask.sum() for batch in batches] == [100]


@pytest.mark.parametrize("stop", [None, "é and", "and then"])
@pytest.mark.parametrize("tokens", [1, 2, 3])
def test_text_and_stop_strings_span_an_interruption(scripted, stop, tokens):
    engine, prompt = scripted
    settings = config(max_tokens=6, stop=stop, top_logprobs=1)
    [batch] = rollout.stream_batches(Choppy(engine, tokens), [prompt], settings, groups=1)
    expected = rollout.generate(engine, [prompt], settings)
    assert (batch.texts, batch.finish_reasons) == (expected.texts, ["stop" if stop else "length"])
    assert torch.equal(batch.completion_ids, expected.completion_ids)
    assert torch.equal(batch.top_token_ids, expected.top_token_ids)


def test_resumed_prefill_keeps_its_leading_space(load):
    pieces = {piece: index for index, piece in enumerate(["</s>", "▁a", "▁b", "▁c", "▁d"])}
    backend = Tokenizer(WordLevel(pieces, unk_token="</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    tokenizer.chat_template = "{% for message in messages %} {{ message.content }}{% endfor %}"
    engine = load(models.scripted([2, 3, 4]), tokenizer=tokenizer)
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    prompt = InferRequest(chat, chat_template_kwargs={"continue_final_message": True})
    [batch] = rollout.stream_batches(Choppy(engine, 1), [prompt], config(max_tokens=2), groups=1)
    assert batch.texts == rollout.generate(engine, [prompt], config(max_tokens=2)).texts == [" c d"]


@pytest.fixture(scope="module")
def scripted():
    tokenizer = models.smol_tokenizer()
    script = [100, *tokenizer.convert_tokens_to_ids(["Ã", "©"]), *models.encode(" and then some more")]  # é in bytes
    with load_engine(models.scripted(script), tokenizer=tokenizer, device="cpu") as engine:
        yield engine, InferRequest(token_ids=script[:1])


def test_resumed_answer_has_its_masks_experts_and_minimum(load):
    engine = load(models.small("qwen3_moe"))
    settings = config(top_k=1, min_tokens=5, return_sampling_mask=True, return_routed_experts=True)
    first = rollout.generate(engine, prompts(1), settings).completion_ids[0]
    settings = replace(settings, stop_token_ids=first[3:4])
    [batch] = rollout.stream_batches(Choppy(engine, 2), prompts(1), settings, groups=1)
    expected = rollout.generate(engine, prompts(1), settings)
    for name in ("completion_ids", "sampling_mask", "routed_experts"):
        assert torch.equal(getattr(batch, name), getattr(expected, name))


def test_resumed_answer_keeps_its_reasoning_budget(load, reference):
    engine, prompt = load(reference), InferRequest(prompt="<think>")
    settings = config(temperature=0, max_reasoning_tokens=3)
    [batch] = rollout.stream_batches(Choppy(engine, 2), [prompt], settings, groups=1)
    expected = rollout.generate(engine, [prompt], settings)
    assert not expected.completion_mask.all()
    assert torch.equal(batch.completion_mask, expected.completion_mask)
    assert torch.equal(batch.completion_ids, expected.completion_ids)


@pytest.mark.parametrize("inside", ["<|im_start|>", "<think>"])
def test_special_token_or_quoted_marker_leaves_a_resumed_budget_alone(load, inside):
    tokenizer = copy.deepcopy(models.smol_tokenizer())
    tokenizer.add_tokens(["<think>", "</think>"])
    model = models.tiny(vocab_size=len(tokenizer))
    settings = config(max_tokens=7, max_reasoning_tokens=4, logit_bias={tokenizer.encode(inside)[0]: 100})
    engine, prompt = load(model, tokenizer=tokenizer), InferRequest(prompt="<think>")
    [batch] = rollout.stream_batches(Choppy(engine, 2), [prompt], settings, groups=1)
    assert tokenizer.decode(batch.completion_ids[0, :5]) == 4 * inside + "</think>"
    assert batch.completion_mask.tolist() == [[1, 1, 1, 1, 0, 1, 1]]


@pytest.mark.parametrize("where", ["native", "remote"])
def test_constraints_and_penalties_hold_over_a_resumed_answer(load, reference, where):
    pytest.importorskip("llguidance")
    biased = {"logit_bias": {7: 100, 8: 99, 9: 98}, "temperature": 0}
    rules = [{"regex": "1234567"}, biased | {"presence_penalty": 50}, biased | {"frequency_penalty": 1.5}]
    with contextlib.ExitStack() as exits:
        engine = load(reference, share_weights=False)
        if where == "remote":
            engine = exits.enter_context(load_engine(exits.enter_context(served(engine)).url, "remote"))
        for settings in (config(**each) for each in rules):
            [batch] = rollout.stream_batches(Choppy(engine, 1), prompts(1), settings, groups=1, max_staleness=1)
            assert torch.equal(batch.completion_ids, rollout.generate(engine, prompts(1), settings).completion_ids)


@pytest.mark.parametrize(
    ("max_staleness", "is_the_servers", "has_core"),
    [(0, False, True), (1, False, True), (0, True, True), (0, True, False), (1, True, False)],
)
def test_adapter_that_is_saved_again_counts_as_an_update(load, tmp_path, max_staleness, is_the_servers, has_core):
    class Recording(Stalling):
        def __getattr__(self, name):
            if name == "core" and not has_core:
                raise AttributeError(name)
            return super().__getattr__(name)

        async def infer_async(self, request, config, **options):
            asked.append((len(saves), request.token_ids))
            return await self._engine.infer_async(request, config, **options)

    def save():
        models.with_lora(models.small(), seed=len(saves)).save_pretrained(tmp_path)
        saves.append(tmp_path)

    asked, saves = [], []
    save()
    engine, adapter = load(models.small(), share_weights=False), AdapterRequest("ours", tmp_path)
    with contextlib.ExitStack() as exits:
        if is_the_servers:
            server = exits.enter_context(served(engine, Model("ours", adapter=adapter)))
            engine, adapter = exits.enter_context(load_engine(server.url, "remote")), AdapterRequest("ours")
        # Rejections make the stream open more groups than a batch takes.
        options = {"max_staleness": max_staleness, "adapter_request": adapter, "keep": lambda group: group.group[0] > 3}
        one_token = config(max_tokens=1)
        for batch in rollout.stream_batches(Recording(engine, []), prompts(12), one_token, groups=1, **options):
            prompt = batch.prompt_ids[0].tolist()
            assert len(saves) - max(at for at, token_ids in asked if token_ids == prompt) <= max_staleness
            save()


def test_resumed_answer_sees_its_images(load):
    model, processor = vision.tiny_vlm("llava")
    engine = Choppy(load(model, tokenizer=processor), 2)
    [batch] = rollout.stream_batches(engine, [InferRequest("<image>", [vision.picture()]), "Hi"], config(), groups=2)
    assert batch.completion_mask.sum(1).tolist() == [8, 8]
    test_images.assert_trainable(model, batch)


def test_resumed_samples_draw_fresh_noise(load):
    model = models.small()
    model.lm_head.weight.data.zero_()  # so that the noise alone picks a token
    [batch] = rollout.stream_batches(Choppy(load(model), 1), prompts(2), config(n=2, max_tokens=4), groups=2)
    assert len(batch.completion_ids.unique()) > 13


def test_what_cannot_resume_is_refused(load, engine):
    penalised, shared = config(presence_penalty=1.0), load(models.small())
    for each in (Stalling(shared, []), Choppy(engine, 2)):
        each.capabilities = WITH_ANOTHER_SAMPLER
        with pytest.raises(UnsupportedError, match="with presence_penalty on this backend, an answer cannot resume"):
            next(rollout.stream_batches(each, prompts(), penalised, groups=1, max_staleness=1))
    with pytest.raises(InvalidRequestError, match="leaves no prompt"):
        shared.infer([request(5)], config(_written=5))
    shared.core.backend.capabilities = WITH_ANOTHER_SAMPLER
    with pytest.raises(UnsupportedError, match="with presence_penalty on this backend"):
        shared.infer([request(5)], replace(penalised, _written=2))


def test_engine_that_cannot_abort_finishes_before_a_batch(load):
    model = models.small()
    engine = Stalling(load(model, share_weights=True), [])
    engine.capabilities, engine.abort = engine.capabilities - {Capability.ABORT}, None
    varied = config(max_tokens=30, stop_token_ids=range(100, 220))
    assert (
        len(run(engine, model, rollout.stream_batches(engine, prompts(3), varied, groups=1, max_staleness=1), 1)) == 3
    )


def test_prompts_are_read_lazily_and_in_order_without_staleness(engine):
    stream = prompts()
    batches = rollout.stream_batches(engine, stream, config(), groups=2)
    assert [next(batches).group.tolist() for _ in range(2)] == [[0, 1], [2, 3]]
    assert next(stream) == request(6, 4)
    batches.close()


def test_reward_gets_the_datasets_row(load, reference):
    rows = [{"prompt": [{"role": "user", "content": "Hi"}], "answer": 7}]
    [batch] = rollout.stream_batches(load(reference), rows, config(), groups=2, reward=lambda row, _: [row["answer"]])
    assert batch.rewards.tolist() == [7]


def test_async_rewards_run_side_by_side(engine):
    both = asyncio.Barrier(2)

    async def reward(prompt, group):
        await both.wait()
        return [len(prompt.token_ids)]

    async def as_in_a_notebook():
        return [*rollout.stream_batches(engine, prompts(2), config(), groups=2, reward=reward)]

    [batch] = asyncio.run(as_in_a_notebook())
    assert batch.rewards.tolist() == [5, 6]


@pytest.mark.parametrize(("count", "message"), [(None, "none of 256 groups in a row"), (3, "rejected all 3 groups")])
def test_keep_that_passes_nothing_raises(engine, count, message):
    with pytest.raises(InvalidRequestError, match=message):
        next(rollout.stream_batches(engine, prompts(count), config(max_tokens=1), groups=8, keep=lambda group: False))
    assert_idle(engine)


@pytest.mark.parametrize("how", ["close", "drop", "raise"])
def test_leaving_frees_the_engine(engine, how):
    class Endless(Stalling):
        async def infer_async(self, request, config, **options):
            tokens = 1 if len(request.token_ids) == 5 else 4000
            return await self._engine.infer_async(request, replace(config, max_tokens=tokens), **options)

    keep = (lambda group: 1 / 0) if how == "raise" else None
    batches = rollout.stream_batches(Endless(engine, []), prompts(3), config(), groups=1, keep=keep, max_staleness=4)
    if how == "raise":
        with pytest.raises(ZeroDivisionError, match="prompt 0 of the stream"):
            next(batches)
    else:
        next(batches)
        wait_until(lambda: load_of(engine) == 2)
        batches.close() if how == "close" else (batches := None)
    assert_idle(engine)
    assert "swiftlite-rollouts" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 0}, "groups must be"),
        ({"max_staleness": -1}, "max_staleness must be"),
        ({"prompts": "Hi"}, "prompts must be"),
        ({"prompts": [request(), {"token_ids": []}], "groups": 2}, "prompt 1 of the stream"),
        ({"keep": True}, "keep must be a function"),
        ({"keep": lambda group: None}, "one bool"),
        ({"keep": lambda group: group.group == 0}, "one bool"),
        ({"reward": lambda prompt, group: 1.0}, "flat list"),
        ({"reward": lambda prompt, group: [1.0]}, "1 numbers for a group of 2"),
        ({"reward": lambda prompt, group: [0, torch.nan]}, "finite number"),
    ],
)
def test_bad_arguments(engine, options, message):
    arguments = {"prompts": prompts(), "config": config(n=2, max_tokens=1), "groups": 1} | options
    with pytest.raises(InvalidRequestError, match=message):
        next(rollout.stream_batches(engine, **arguments))
