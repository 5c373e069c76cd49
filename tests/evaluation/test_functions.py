"""Async metrics and TRL's reward functions."""

import asyncio
from functools import partial

import pytest
from trl import rewards

from swiftlite import InvalidRequestError, RequestConfig, evaluate
from swiftlite.evaluation.scoring import MAX_PENDING_SAMPLES
from tests.support import models
from tests.support.files import SUMS, chat
from tests.support.reasoning import thinker


def test_async_calls_overlap_up_to_a_bound_and_keep_their_order(score):
    running, peak, loops, full = set(), [], set(), asyncio.Event()

    async def judge(response, label):
        loops.add(asyncio.get_running_loop())
        running.add(response)
        peak.append(len(running))
        if len(running) == MAX_PENDING_SAMPLES:
            full.set()
        await asyncio.wait_for(full.wait(), 60)
        running.remove(response)
        return int(response)

    async def in_a_notebook():
        return score(judge, ("a", "7"))

    found = score(judge, *(("a", str(2 * row), str(2 * row + 1)) for row in range(100)))
    assert [value for row in found.rows for value in row["scores"]["judge"]] == list(range(200))
    assert (asyncio.run(in_a_notebook()).scores["judge"].value, max(peak), len(loops)) == (7, MAX_PENDING_SAMPLES, 1)


def test_async_metric_that_raises_names_its_row(score):
    async def judge(response, label):
        return 1 / int(response)

    with pytest.raises(InvalidRequestError, match="row 1: the metric judge raised ZeroDivisionError"):
        score(judge, ("a", "1"), ("a", "0"))


def test_trls_rewards_on_text(score):
    metrics = ["trl.rewards:accuracy_reward", rewards.think_format_reward]
    metrics.append(partial(rewards.reasoning_accuracy_reward, reasoning_delimiters=["</think>"]))
    answers = r"<think>a</think>\boxed{4}", r"\boxed{4}"
    found = score(metrics, (4, *answers), ("5", *answers), ("no number", *answers))
    assert [list(row["scores"].values()) for row in found.rows] == [
        [[1, 1], [1, 0], [1, 0]],
        [[0, 0], [1, 0], [0, 0]],
        [[None, None], [1, 0], [None, 0]],
    ]
    assert (found.scores["accuracy_reward"].value, found.skipped, found.total) == (0.5, 1, 3)


def test_trls_rewards_on_token_ids(load, score):
    overlong, repetition = rewards.get_soft_overlong_punishment(8, 4), rewards.get_repetition_penalty_reward(1)
    engine = load(models.scripted(models.encode("\n454")))
    [row] = evaluate(engine, SUMS[:1], [overlong, repetition], RequestConfig(temperature=0, max_tokens=5)).rows
    assert list(row["scores"].values()) == [[-1 / 4], [pytest.approx(-3 / 5)]]
    with pytest.raises(InvalidRequestError, match="takes completion_ids, and only a job"):
        score(overlong, ("a", "a"))


def test_reward_gets_the_row_as_in_trl(score):
    calls = []

    async def reward(prompts, completions, target, level, **kwargs):
        calls.append((prompts, completions, target, level))
        return [1]

    def on_text(prompts, completions: list[str]):
        calls.append((prompts, completions))
        return [1]

    row = {"response": "A", "labels": "B", "messages": chat("Q", "A"), "level": 3}
    score(reward, row)
    score(on_text, row)
    assert calls == [([chat("Q")], [chat("Q", "A")[1:]], ["B"], [3]), (["Q"], ["A"])]


def test_functions_get_the_thought_that_was_split_off(load):
    model, tokenizer = thinker()
    engine, seen = load(model, tokenizer=tokenizer), []

    def plain(response, label, prompts=()):
        seen.append(response)
        return 1

    def reward(completions: list[str]):
        seen.extend(completions)
        return [1] * len(completions)

    for split in (False, True):
        config = RequestConfig(temperature=0, max_tokens=9, max_reasoning_tokens=2, split_reasoning=split)
        [row] = evaluate(engine, [{"query": "Q", "answer": "Yes"}], ["acc", plain, reward], config).rows
    assert (row["response"], row["scores"]["acc"]) == ("Yes", [1])
    assert "HmHm" in seen[0]
    assert seen == [seen[0]] * 4


def test_datasets_own_columns_are_not_taken_for_a_split_answer(score):
    row = {"response": "A", "labels": "A", "messages": chat("Q", "A")}
    found = score(lambda completions, tool_calls: tool_calls, row | {"tool_calls": 1}, row | {"tool_calls": 0})
    assert ([each["scores"]["<lambda>"] for each in found.rows], found.total) == ([[1], [0]], 2)
    own = {"labels": "4", "reasoning_content": "The dataset's."}
    cut = own | {"response": "4", "finish_reason": "length"}
    assert score("acc", own | {"response": "5</think>4"}, cut).scores["acc"].value == 0.5


@pytest.mark.parametrize(
    ("reward", "cause"),
    [
        (lambda completions: 1.0, "a reward for each completion"),
        (lambda completions: [1, 1], "a reward for each completion"),
        (lambda completions: ["1"], "a finite number"),
        (lambda completions: [None], "None for every answer"),
        (lambda completions, level: [1], "takes level, and the row has no such column"),
    ],
)
def test_bad_rewards(score, reward, cause):
    with pytest.raises(InvalidRequestError, match=cause):
        score(reward, ("a", "a"))
