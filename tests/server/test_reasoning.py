"""A thinking model, through the engine, the server and a rollout."""

from dataclasses import replace

import pytest

from swiftlite import RequestConfig, load_engine
from swiftlite.server.models import Model
from swiftlite.templates.prompting import Prompting
from tests.support.reasoning import thinker
from tests.support.servers import CHAT, COMPLETIONS, HELLO, events_of, refusal, served

DEFAULTS = RequestConfig(max_tokens=9, split_reasoning=True, max_reasoning_tokens=2)


@pytest.fixture(scope="module")
def thinking():
    model, tokenizer = thinker()
    with load_engine(model, tokenizer=tokenizer, device="cpu") as engine:
        yield engine


def test_reply_and_stream_have_the_same_thought(thinking):
    with served(thinking, defaults=DEFAULTS) as server:
        [choice] = server.post(CHAT, HELLO | {"return_token_ids": True}).json()["choices"]
        deltas = [event["choices"][0]["delta"] for event in events_of(server.post(CHAT, HELLO | {"stream": True}).text)]
        [unsplit] = server.post(CHAT, HELLO | {"split_reasoning": False}).json()["choices"]
        [raw] = server.post(COMPLETIONS, {"prompt": "\n"}).json()["choices"]
        assert refusal(server.post(COMPLETIONS, {"prompt": "\n", "split_reasoning": True}))[0] == 400
    assert choice["message"] == {"role": "assistant", "content": "Yes", "reasoning_content": "HmHm"}
    assert choice["forced"] == [False, False, False, True, False, False]
    assert ["".join(each.get(name, "") for each in deltas) for name in ("reasoning_content", "content")] == [
        "HmHm",
        "Yes",
    ]
    assert (unsplit["message"], raw["text"]) == ({"role": "assistant", "content": "HmHmYes"}, "HmHmYes")


def test_prefix_that_opens_the_thought_stays_out_of_the_answer(thinking):
    prompting = Prompting(template="chatml", template_backend="swift", response_prefix="<think>")
    model = Model("tiny", prompting.with_tokenizer(thinking.tokenizer))
    with served(thinking, base=model, defaults=DEFAULTS) as server:
        message = server.post(CHAT, HELLO).json()["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("HmHm", "Yes")


def test_constraint_starts_once_the_budget_has_closed_the_thought(thinking):
    [response] = thinking.infer(["Hi"], replace(DEFAULTS, choice=["No"], n=2))
    assert {(each.message.reasoning_content, each.message.content) for each in response.choices} == {("HmHm", "No")}
