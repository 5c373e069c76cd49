"""`rollout.run_episodes`: the trained tokens are the sampled ones, and the rest is the template's."""

import asyncio

import pytest

from infer_engines.backends.lmdeploy import turbomind
from infer_engines.generation_config import resolve
from infer_engines.sampling.jobs import GenerateJob
from infer_engines.sampling.samples import Sample
from swiftlite import InvalidRequestError, RequestConfig, rollout
from tests.support import models
from tests.support.engines import assert_idle
from tests.support.models import EOS, encode

SPLIT_HELLO = [*encode("hel"), *encode("lo")]  # decodes to "hello", which encodes to one other id
CONFIG = RequestConfig.for_rollout(max_tokens=8, seed=0)
TOOL = {"role": "tool", "content": "42"}
OPENING = "<|im_start|>tool\n42<|im_end|>\n<|im_start|>assistant\n"


class Replies:
    def __init__(self, *replies):
        self.replies = [*replies, None]

    def step(self, messages):
        return self.replies.pop(0)


@pytest.fixture(scope="module")
def greeter():
    """Answers every turn with a split "hello"."""
    return models.scripted([*encode("\n"), *SPLIT_HELLO, EOS])


def test_sampled_ids_are_kept_exactly(load, greeter):
    engine = load(greeter)
    batch = rollout.run_episodes(engine, ["Hi"], lambda: Replies([TOOL]), CONFIG, max_turns=5)

    between = encode(f"\n{OPENING}")
    assert batch.completion_ids.tolist() == [[*SPLIT_HELLO, EOS, *between, *SPLIT_HELLO, EOS]]
    assert batch.completion_mask.tolist() == [[1, 1, 1, *[0] * len(between), 1, 1, 1]]
    assert batch.weight_versions.tolist() == [[0, 0, 0, *[-1] * len(between), 0, 0, 0]]
    assert (batch.texts, batch.finish_reasons) == (["hello"], ["stop"])
    whole = engine.tokenizer.decode([*batch.prompt_ids[0], *batch.completion_ids[0]])
    assert whole + "\n" == engine.tokenizer.apply_chat_template(batch.messages[0], tokenize=False)


def test_turn_that_a_stop_string_ended_is_closed_by_the_template(load, greeter):
    config = RequestConfig.for_rollout(stop="hello")
    batch = rollout.run_episodes(load(greeter), ["Hi"], lambda: Replies(TOOL), config, max_turns=2)
    assert batch.completion_ids.tolist() == [[*SPLIT_HELLO, *encode(f"<|im_end|>\n{OPENING}"), *SPLIT_HELLO]]


def test_episodes_of_different_lengths_make_one_trainable_batch(load, assert_trainable):
    model = models.tiny()
    config = RequestConfig.for_rollout(n=2, max_tokens=40, stop=["e", "a"], seed=0)
    engine = load(model, share_weights=False)

    def run():
        return rollout.run_episodes(
            engine, ["One", "Three"], lambda prompt: Replies(*["Go on."] * (len(prompt) - 3)), config, max_turns=9
        )

    batch = run()
    assert batch.group.tolist() == [0, 0, 1, 1]
    assert [len(messages) for messages in batch.messages] == [2, 2, 6, 6]
    assert len({tuple(row) for row in batch.completion_ids.tolist()}) == 4
    assert run().completion_ids.equal(batch.completion_ids)
    assert_trainable(model, batch)


@pytest.mark.parametrize(
    ("limit", "turns", "reason"),
    [({"max_turns": 2}, 2, "max_turns"), ({"max_model_len": 45}, 1, "context"), ({"max_tokens": 1}, 1, "cut")],
    ids=str,
)
def test_limit_ends_an_episode_on_the_models_turn(load, greeter, limit, turns, reason):
    engine = load(greeter, max_model_len=limit.get("max_model_len"))
    config = RequestConfig.for_rollout(max_tokens=limit.get("max_tokens"))
    batch = rollout.run_episodes(
        engine, ["Hi"], lambda: Replies(*[TOOL] * 9), config, max_turns=limit.get("max_turns", 9)
    )
    assert (batch.finish_reasons, batch.end_reasons) == (["length"], [reason])
    assert [message["role"] for message in batch.messages[0]].count("assistant") == turns
    assert (batch.messages[0][-1]["role"], batch.completion_mask[0, -1]) == ("assistant", 1)


@pytest.mark.parametrize("in_loop", [False, True])
def test_async_environments_wait_side_by_side(load, greeter, in_loop):
    engine, everyone = load(greeter), asyncio.Barrier(3)

    class Meeting:
        async def step(self, messages):
            await asyncio.wait_for(everyone.wait(), 60)
            return [*messages, TOOL] if len(messages) == 2 else None

    def run():
        return rollout.run_episodes(engine, ["Hi"] * 3, Meeting, CONFIG, max_turns=5)

    async def notebook_cell():
        return run()

    batch = asyncio.run(notebook_cell()) if in_loop else run()
    assert [[message["role"] for message in chat] for chat in batch.messages] == [
        ["user", "assistant", "tool", "assistant"]
    ] * 3


def test_error_in_one_environment_stops_the_others(load, greeter):
    class Broken:
        def __init__(self, prompt):
            self.prompt = prompt

        def step(self, messages):
            if self.prompt == "bad" and len(messages) > 4:
                raise KeyError("planted")
            return TOOL

    engine = load(greeter)
    with pytest.raises(KeyError, match="planted"):
        rollout.run_episodes(engine, ["good", "bad"], Broken, CONFIG, max_turns=1000)
    assert_idle(engine)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompts": [{"prompt": "raw"}]}, "messages"),
        ({"max_turns": 0}, "max_turns"),
        ({"config": RequestConfig(n=2, num_beams=2)}, "equal episodes"),
        ({"make_env": Replies()}, "make_env"),
        ({"make_env": lambda: Replies(([TOOL], 1.0, False))}, "env.step"),
        ({"make_env": lambda: Replies([])}, "env.step"),
        ({"make_env": lambda: Replies((None, float("nan")))}, "finite"),
        ({"make_env": []}, "no tools"),
        ({"make_env": [lambda x: x]}, "cannot be described"),
        ({"make_env": [{"type": "function"}]}, "a tool must be"),
        ({"timeout": 0}, "timeout"),
        ({"make_env": lambda: Replies({"role": "tool", "content": 42})}, "content"),
    ],
)
def test_bad_argument(load, greeter, arguments, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        rollout.run_episodes(load(greeter), **{"prompts": ["Hi"], "make_env": Replies, "max_turns": 2} | arguments)


def test_episodes_are_samples_with_no_temperature_given(load):
    config = RequestConfig(n=3, max_tokens=4, seed=0)
    batch = rollout.run_episodes(load(models.tiny()), ["Hi"], Replies, config, max_turns=1)
    assert len(set(batch.texts)) == 3


def test_turbomind_gets_a_new_seed_for_each_turn():
    decoding = resolve(CONFIG, None, models.smol_tokenizer())
    jobs = [GenerateJob(ids, decoding, max_tokens=8, min_tokens=0, seed=0) for ids in [(5, 6), (5, 6, 7, 8)]]
    first, second = (turbomind._to_settings(Sample(job, 0, [*job.token_ids]))["random_seed"] for job in jobs)
    assert first != second
