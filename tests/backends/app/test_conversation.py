"""The buttons' work, without a browser."""

import asyncio
import contextlib
import random
import threading
import time

import pytest

from swiftlite import EngineError, InvalidRequestError, RequestConfig
from swiftlite.app.conversation import Conversation, Question
from swiftlite.app.models import EngineModel
from swiftlite.batch.batch_runner import BatchRunner
from swiftlite.cli.app import AppFlags
from swiftlite.cli.parsing import parse
from swiftlite.templates.prompting import Prompting
from tests.support import models
from tests.support.engines import PATIENCE, assert_idle, load_of, wait_until
from tests.support.files import chat

ENDLESS, SHORT = RequestConfig(ignore_eos=True), RequestConfig(max_tokens=4)


@pytest.fixture
def run(threads):
    """On a thread, since Playwright keeps an event loop running on the main one."""
    return lambda coroutine: threads.submit(asyncio.run, coroutine).result(2 * PATIENCE)


def conversation_with(engine, prompting=None, **options):
    runner = BatchRunner(engine, SHORT, (prompting or Prompting()).with_tokenizer(engine.tokenizer))
    return Conversation(EngineModel(runner, "tiny", **options))


async def ask(conversation, text, config=SHORT, system=""):
    async with contextlib.aclosing(conversation.ask(text and Question(text), system, config)) as frames:
        async for _ in frames:
            pass


@pytest.mark.parametrize("streams", [True, False])
def test_200_stops_at_random_moments_never_hang(engine, run, streams):
    async def user(seed):
        chance, conversation, kept = random.Random(seed), conversation_with(engine, streams=streams), 0
        for _ in range(50):
            asking = asyncio.create_task(ask(conversation, "Hello", ENDLESS))
            await asyncio.sleep(chance.choice([0, 0.002, 0.1]) * chance.random())
            assert conversation.is_busy
            if (way := chance.choice(["stop", "stop", "clear", "leave"])) == "leave":
                asking.cancel()
                await asyncio.wait([asking])
                await asyncio.wait_for(_until_free(conversation), PATIENCE)
            else:
                await asyncio.wait_for(asyncio.gather(getattr(conversation, way)(), asking), PATIENCE)
            assert (conversation.is_busy, conversation.error) == (False, None)
            assert all(turn.answer and turn.finish_reason == "abort" for turn in conversation.turns)
            assert not (way == "clear" and conversation.turns)
            kept += bool(conversation.turns)
        await ask(conversation, "Still there?")
        assert conversation.turns[-1].finish_reason == "length"
        return kept

    async def users():
        return await asyncio.gather(*map(user, range(4)))

    assert any(run(users())) == streams  # some stops came in the middle of an answer
    wait_until(lambda: not load_of(engine))
    assert_idle(engine)


async def _until_free(conversation):
    while conversation.is_busy:
        await asyncio.sleep(0.001)


def test_frames_of_a_long_answer_leave_the_browser_time(engine, run, monkeypatch):
    monkeypatch.setattr(Prompting, "answer", lambda self, written: "." * 50_000 + written)

    async def pause_after_a_long_frame():
        conversation = conversation_with(engine)
        async with contextlib.aclosing(conversation.ask(Question("Hello"), "", ENDLESS)) as frames:
            while not (conversation.turns and conversation.turns[0].answer):
                await anext(frames)
            shown = time.monotonic()
            await anext(frames)
            return time.monotonic() - shown

    assert run(pause_after_a_long_frame()) > 1  # a slow machine only makes it longer
    wait_until(lambda: not load_of(engine))


def test_what_cannot_be_asked_changes_nothing(engine, run):
    async def scenario():
        conversation = conversation_with(engine)
        with pytest.raises(InvalidRequestError, match="no answer to retry"):
            await ask(conversation, None)
        with pytest.raises(InvalidRequestError, match="is empty"):
            await ask(conversation, " \n")
        asking = asyncio.create_task(ask(conversation, "One", ENDLESS))
        await asyncio.sleep(0)
        with pytest.raises(InvalidRequestError, match="under way"):
            await ask(conversation, "Two")
        await asyncio.gather(conversation.stop(), asking)
        assert (conversation.turns, conversation.unanswered) == ([], Question("One"))

    run(scenario())


@pytest.mark.parametrize(("flags", "different"), [([], 4), (["--seed", "42"], 2)])
def test_tabs_sample_alike_only_with_a_seed_and_a_retry_never(engine, run, flags, different):
    config = parse(AppFlags, "app", ["--temperature", "1", "--max_new_tokens", "12", *flags]).config()
    answers = set()
    for conversation in (conversation_with(engine), conversation_with(engine)):
        for text in ("Hello", None):
            run(ask(conversation, text, config))
            answers.add(conversation.turns[0].answer)
    assert len(answers) == different


def test_a_failed_retry_keeps_the_earlier_answer(load, checkpoint, run):
    conversation = conversation_with(engine := load(checkpoint))
    run(ask(conversation, "Hello"))
    [turn] = conversation.turns
    engine.close()
    run(ask(conversation, None))
    assert isinstance(conversation.error, EngineError)
    assert (conversation.turns, conversation.unanswered) == ([turn], None)


@pytest.mark.parametrize("streams", [True, False])
def test_an_ms_swift_template_and_its_prefix_apply(engine, run, streams):
    prompting = Prompting("qwen", response_prefix="Well,").with_tokenizer(engine.tokenizer)
    conversation = conversation_with(engine, prompting, streams=streams)
    run(ask(conversation, "One"))
    run(ask(conversation, "Two", system="Be brief."))
    request = prompting.request(chat("One", conversation.turns[0].answer, "Two", system="Be brief."))
    [expected] = engine.infer([request], SHORT)
    assert conversation.turns[1].answer == "Well," + expected.choices[0].message.content


def test_stop_does_not_wait_for_a_slow_step(load, run):
    """A large image's step takes seconds, and every tab shares the event loop."""
    model, entered, release = models.tiny(), threading.Event(), threading.Event()
    engine = load(model)

    @model.lm_head.register_forward_pre_hook
    def hold(*_):
        entered.set()
        release.wait(4 * PATIENCE)

    async def scenario():
        for conversation in (conversation_with(engine), conversation_with(engine, streams=False)):
            asking = asyncio.create_task(ask(conversation, "Hello", ENDLESS))
            assert await asyncio.to_thread(entered.wait, PATIENCE)
            await asyncio.gather(conversation.stop(), asking)
            assert conversation.unanswered == Question("Hello")

    try:
        run(scenario())
    finally:
        release.set()
    wait_until(lambda: not load_of(engine))
