"""What an episode's environment gets and may return, and what happens when it fails, hangs or is aborted."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

from swiftlite import InferRequest, RequestConfig, UnsupportedError, load_engine, rollout
from tests.support import models, tools
from tests.support.engines import assert_idle
from tests.support.models import EOS, encode
from tests.support.reasoning import thinker
from tests.support.servers import served

CONFIG = RequestConfig.for_rollout(max_tokens=16, seed=0)


@pytest.fixture(scope="module")
def greeter():
    model = models.scripted([*encode("\n"), *encode("hello"), EOS])
    with load_engine(model, tokenizer=models.smol_tokenizer(), device="cpu") as engine:
        yield engine


@pytest.fixture(scope="module")
def caller():
    model, tokenizer = tools.caller()
    with load_engine(model, tokenizer=tokenizer, device="cpu") as engine:
        yield engine


@pytest.fixture
def release():
    """Frees the threads that a test has left waiting."""
    yield (event := threading.Event())
    event.set()


def watching(seen, reply="Go on."):
    return lambda: SimpleNamespace(step=lambda messages: seen.append(messages[-1]) or reply)


def weather(city: str, days: int = 1):
    """A forecast.

    Args:
        city: Where.
        days: How far ahead.
    """
    return {"Bern": {"rain": days}}[city]


def test_every_turn_has_its_parsed_calls_beside_its_whole_text(caller):
    seen = []
    rollout.run_episodes(caller, [InferRequest("Rain?", tools=tools.TOOLS)], watching(seen), CONFIG, max_turns=2)
    assert [message["content"] for message in seen] == ["".join(tools.PIECES)] * 2
    assert [[call["function"]["arguments"] for call in each["tool_calls"]] for each in seen] == [tools.ARGUMENTS] * 2
    assert len({call["id"] for message in seen for call in message["tool_calls"]}) == 4


def test_calls_are_parsed_by_the_requests_own_template(load):
    model, tokenizer = tools.caller()
    options = {"chat_template": tokenizer.chat_template}
    tokenizer.chat_template, tokenizer.response_template = models.smol_tokenizer().chat_template, None
    request = InferRequest("Rain?", chat_template_kwargs=options)
    batch = rollout.run_episodes(load(model, tokenizer=tokenizer), [request], [weather], CONFIG, max_turns=2)
    assert [message["role"] for message in batch.messages[0]] == ["user", "assistant", "tool", "tool", "assistant"]


def test_every_turns_forced_tokens_are_outside_the_loss_mask(load):
    (model, tokenizer), seen = thinker(), []
    config = RequestConfig.for_rollout(max_tokens=9, max_reasoning_tokens=2, split_reasoning=True)
    batch = rollout.run_episodes(load(model, tokenizer=tokenizer), ["Hi"], watching(seen), config, max_turns=2)
    assert tokenizer.decode(batch.completion_ids[0]).count("HmHm</think>Yes") == 2
    assert tokenizer.decode(batch.completion_ids[batch.completion_mask == 1]) == "<think>HmHmYes<|im_end|>" * 2
    assert [message["reasoning_content"] for message in seen] == ["HmHm"] * 2


def test_turn_keeps_its_stop_string(caller):
    seen, config = [], RequestConfig.for_rollout(stop="</tool_call>")
    request = InferRequest("Rain?", tools=tools.TOOLS)
    batch = rollout.run_episodes(caller, [request], watching(seen), config, max_turns=2)
    assert [(each["content"], len(each["tool_calls"])) for each in seen] == [("".join(tools.PIECES[:5]), 1)] * 2
    assert batch.texts == ["".join(tools.PIECES[:4])]


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ({"stop_strings": ["lo"]}, {}),
        ({"eos_token_id": encode("hello")}, {}),
        ({}, {"stop_token_ids": encode("hello")}),
        ({}, {"stop_token_ids": [EOS], "skip_special_tokens": False}),
        ({}, {"stop": "lo", "include_stop_str_in_output": True}),
    ],
)
def test_episodes_text_ends_as_any_answers_does(load, saved, options):
    model = models.scripted([*encode("\n"), *encode("hello"), EOS])
    model.generation_config.update(**saved)
    engine, config = load(model), RequestConfig(max_tokens=4, seed=0, **options)
    batch = rollout.run_episodes(engine, ["Hi"], watching([], None), config, max_turns=1)
    assert batch.texts == rollout.generate(engine, ["Hi"], config).texts


def test_functions_are_described_and_run_and_their_errors_go_to_the_model(caller):
    batch = rollout.run_episodes(caller, ["Rain?"], [weather], CONFIG, max_turns=2)
    _, asked, *results, _ = batch.messages[0]
    assert [result["content"] for result in results] == ['{"rain": 1}', "KeyError: 'Oslo'"]
    assert [result["tool_call_id"] for result in results] == [call["id"] for call in asked["tool_calls"]]
    assert "How far ahead." in caller.tokenizer.decode(batch.prompt_ids[0])
    given = caller.tokenizer.decode(batch.completion_ids[batch.completion_mask == 0])
    blocks = "".join(f"\n<tool_response>\n{result['content']}\n</tool_response>" for result in results)
    assert given == f"\n<|im_start|>user{blocks}<|im_end|>\n<|im_start|>assistant\n"
    assert (batch.end_reasons, batch.rewards) == (["max_turns"], None)


def test_turn_without_a_call_gets_the_tool_environments_reward(caller):
    def make_env(row):
        return rollout.ToolEnv([weather], reward=lambda messages: messages[-1]["content"] == row["answer"])

    rows = [{"messages": "Rain?", "answer": answer} for answer in ("Let me look.", "No.")]
    batch = rollout.run_episodes(caller, rows, make_env, RequestConfig.for_rollout(stop="look."), max_turns=2)
    assert (batch.rewards.tolist(), batch.end_reasons) == ([1, 0], ["done", "done"])


def test_functions_need_a_model_whose_calls_can_be_parsed(greeter):
    with pytest.raises(UnsupportedError, match="response_template"):
        rollout.run_episodes(greeter, ["Hi"], [weather], CONFIG, max_turns=2)


@pytest.mark.parametrize("column", ["messages", "prompt"])
@pytest.mark.parametrize("takes", ["row", "keywords"])
def test_environment_gets_its_row_and_its_rewards_add_up(greeter, column, takes):
    closed = []

    class Quiz:
        async def reset(self, row):
            self.answer = row["answer"]
            return f"Say {self.answer}."

        def step(self, messages):
            return ("Again.", 0.25) if len(messages) == 3 else (None, self.answer)

        def close(self):
            closed.append(self.answer)

    class TakesKeywords(Quiz):
        def reset(self, answer, **others):
            return super().reset({"answer": answer})

    rows = [{column: [{"role": "system", "content": "Obey."}], "answer": answer} for answer in (2, 5)]
    batch = rollout.run_episodes(greeter, rows, Quiz if takes == "row" else TakesKeywords, CONFIG, max_turns=3)
    assert (batch.rewards.tolist(), sorted(closed)) == ([2.25, 5.25], [2, 5])
    assert batch.messages[1][1] == {"role": "user", "content": "Say 5."}
    assert "Say 5." in greeter.tokenizer.decode(batch.prompt_ids[1])


def failing_in(place, closed):
    class Env:
        def __init__(self, prompt):
            self.prompt = prompt
            self.visit("make")

        def visit(self, name):
            if (self.prompt, name) == ("bad", place):
                raise KeyError("planted")

        def reset(self):
            self.visit("reset")

        def step(self, messages):
            self.visit("step")
            return None, 1

        async def close(self):
            for _ in range(20):  # the other episode fails meanwhile
                await asyncio.sleep(0)
            closed.append(self.prompt)
            self.visit("close")

    return Env


@pytest.mark.parametrize("place", ["make", "reset", "step", "close"])
def test_exception_fails_its_row_alone_or_the_call_and_every_environment_is_closed(greeter, place):
    closed, made = [], ["good"] if place == "make" else ["bad", "good"]
    arguments = greeter, ["good", "bad"], failing_in(place, closed), CONFIG
    batch = rollout.run_episodes(*arguments, max_turns=2, return_exceptions=True)
    assert (batch.end_reasons, batch.finish_reasons) == (["done", "error"], ["stop", "abort"])
    assert [type(error) for error in batch.errors] == [type(None), KeyError]
    assert batch.rewards.isnan().tolist() == [False, True]
    assert batch.prompt_ids[1, batch.prompt_mask[1] == 1].tolist() == greeter.infer(["bad"], CONFIG)[0].prompt_token_ids
    assert batch[[0]].errors == [None]
    assert sorted(closed) == made

    closed.clear()
    with pytest.raises(KeyError, match="planted"):
        rollout.run_episodes(*arguments, max_turns=2)
    assert sorted(closed) == made


@pytest.mark.parametrize("is_async", [False, True])
def test_timeout_ends_a_step_that_never_returns(greeter, release, is_async):
    env = SimpleNamespace(step=lambda messages: asyncio.Event().wait() if is_async else release.wait())
    batch = rollout.run_episodes(
        greeter, ["Hi"], lambda: env, CONFIG, max_turns=2, timeout=0.01, return_exceptions=True
    )
    assert isinstance(batch.errors[0], TimeoutError)
    assert "env.step took longer" in str(batch.errors[0])
    assert batch.texts == ["hello"]


@pytest.mark.parametrize("timeout", [None, 60])
def test_tool_environments_plain_reward_runs_on_a_thread_only_under_a_timeout(caller, timeout):
    ours, config = threading.current_thread(), RequestConfig.for_rollout(stop="look.")
    env = rollout.ToolEnv([weather], reward=lambda messages: threading.current_thread() is ours)
    batch = rollout.run_episodes(caller, ["Rain?"], lambda: env, config, max_turns=1, timeout=timeout)
    assert batch.rewards.tolist() == [timeout is None]


def test_plain_methods_stay_on_the_callers_thread(greeter):
    threads = []
    env = SimpleNamespace(step=lambda messages: threads.append(threading.current_thread()))
    rollout.run_episodes(greeter, ["Hi"], lambda: env, CONFIG, max_turns=2)
    assert threads == [threading.current_thread()]


def test_abort_reaches_an_episode_inside_a_plain_tool(caller, release):
    def weather(city: str):
        """A forecast.

        Args:
            city: Where.
        """
        caller.abort()
        release.wait()

    batch = rollout.run_episodes(caller, ["Rain?"], [weather], CONFIG, max_turns=3)
    assert (batch.end_reasons, batch.finish_reasons, len(batch.messages[0])) == (["abort"], ["abort"], 2)
    assert batch.completion_mask.all()
    assert_idle(caller)


@pytest.mark.parametrize("waits", [False, True])
def test_abort_by_id_ends_that_prompts_episodes_only(greeter, waits):
    closed = []

    class Env:
        def __init__(self, request):
            self.id = request.request_id

        def step(self, messages):
            if self.id == "kept":
                return "Go on." if len(messages) == 2 else None
            greeter.abort(self.id)
            return asyncio.Event().wait() if waits else "Go on."

        def close(self):
            closed.append(self.id)

    requests = [InferRequest("Hi", request_id=name) for name in ("kept", "ended")]
    batch = rollout.run_episodes(greeter, requests, Env, CONFIG, max_turns=3)
    assert (batch.end_reasons, [*map(len, batch.messages)]) == (["done", "abort"], [4, 2])
    assert sorted(closed) == ["ended", "kept"]


@pytest.mark.parametrize("ending", ["abort", "close"])
def test_ending_a_remote_engines_work_reaches_an_episode_inside_a_step(greeter, ending):
    async def step(messages):
        getattr(client, ending)()
        await asyncio.Event().wait()

    with served(greeter) as server, load_engine(server.url, "remote") as client:
        batch = rollout.run_episodes(client, ["Hi"], lambda: SimpleNamespace(step=step), CONFIG, max_turns=2)
    assert (batch.end_reasons, batch.texts) == (["abort"], ["hello"])


def test_reply_far_past_the_context_ends_its_episode(greeter):
    batch = rollout.run_episodes(greeter, ["Hi"], watching([], "1" * 140_000), CONFIG, max_turns=2)
    assert batch.end_reasons == ["context"]
