"""Rollouts of several turns against an environment."""

import asyncio
import contextlib
import copy
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from infer_engines import checks
from infer_engines.engine.commands import result_of
from infer_engines.errors import ContextFullError, InvalidRequestError, UnsupportedError
from infer_engines.images.references import has_images, images_of, listed_images, separate_images
from infer_engines.images.vision import PreparedImage
from infer_engines.protocol import InferEngine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig, RequestLike
from infer_engines.responses import InferResponse
from infer_engines.tokenization.chat_template import ChatTemplate, Messages, text_of
from swiftlite.rollout.batches import RolloutBatch, Row, collate
from swiftlite.rollout.inputs import as_requests, config_for_step, images_in, reseeded, vision_of, with_images_read

T = TypeVar("T")
Ask = Callable[[InferRequest], Awaitable[InferResponse]]

_PLACEHOLDER = "XQZsampledturnZQX"


def run_episodes(
    engine: InferEngine,
    prompts: Iterable[RequestLike | Sequence[Mapping[str, Any]]],
    make_env: Callable[..., Any],
    config: RequestConfig | None = None,
    *,
    max_turns: int,
    step: int = 0,
    adapter_request: AdapterRequest | None = None,
) -> RolloutBatch:
    """`config.n` episodes of each prompt, each with its own `make_env()`, or `make_env(prompt)` if that needs one.

    After each of the model's turns, `env.step(messages)`, plain or async, gets the conversation so far and returns
    the next messages, or None to end the episode.
    """
    max_turns = checks.integer("max_turns", max_turns, low=1)
    config = config_for_step(config, step)
    if config.n > 1 and (config.num_beams or 1) > 1:
        raise InvalidRequestError(f"beam search would give n={config.n} equal episodes: leave num_beams out to sample")
    prompts = list(checks.many("prompts", prompts))
    requests = as_requests(prompts)
    if any(request.messages is None for request in requests):
        raise InvalidRequestError("an episode is a chat, so its prompt must be messages, not raw text or ids")
    if not callable(make_env):
        raise checks.refusal("make_env", "a function or class that makes an environment", make_env)
    wants_prompt = _needs_an_argument(make_env)
    read = with_images_read(engine, requests)

    async def run_one(group: int, index: int) -> tuple[Row, Messages]:
        own = reseeded(replace(config, n=1), group, index)
        ask = partial(engine.infer_async, config=own, adapter_request=adapter_request)
        env = make_env(prompts[group]) if wants_prompt else make_env()
        history = [dict(message) for message in requests[group].messages or ()]  # type: ignore[arg-type]
        return await _run_episode(ask, TurnEncoder(engine, read[group]), history, env, group, max_turns)

    async def run_all() -> list[tuple[Row, Messages]]:
        return await asyncio.gather(
            *(run_one(group, index) for group in range(len(requests)) for index in range(config.n))
        )

    episodes = _run_to_end(run_all())
    return collate(engine, config, [row for row, _ in episodes], [messages for _, messages in episodes])


class TurnEncoder:
    """The ids that a chat template puts between sampled turns, for the episodes that start from `request`."""

    def __init__(self, engine: InferEngine, request: InferRequest) -> None:
        self.request = request
        self._tokenizer = engine.tokenizer
        self._template = ChatTemplate(engine.tokenizer, "the model")
        self._vision = vision_of(engine)

    async def read_images(self, reply: Messages) -> Sequence[PreparedImage]:
        if not has_images(request := InferRequest(reply)):
            return ()
        if self._vision is None:
            raise UnsupportedError("the environment replied with an image, and this engine takes none")
        return await asyncio.to_thread(self._vision.prepare, images_of(request))

    def ids_between(
        self, history: Messages, sampled: list[int], reply: Messages, images: Sequence[PreparedImage]
    ) -> list[int]:
        """What follows `sampled`, the assistant's turn after `history`: its ending, the reply, and the next opening.

        Rendering the conversation afresh would not do: text does not always encode to the ids that it was decoded
        from, and some templates rewrite earlier turns.
        """
        text = self._render([*history, {"role": "assistant", "content": _PLACEHOLDER}, *reply])
        if text.count(_PLACEHOLDER) != 1:
            raise UnsupportedError(
                "the chat template does not show an earlier answer as it was, so it cannot run episodes"
            )
        after = text.partition(_PLACEHOLDER)[2]
        after = self._vision.expand_text(after, images) if self._vision else after
        # Encoded behind some text, since SentencePiece puts a space before whatever comes first.
        lead, whole = self._encode(_PLACEHOLDER), self._encode(_PLACEHOLDER + after)
        ids = whole[len(lead) :] if whole[: len(lead)] == lead else self._encode(after)
        # The model has usually closed its own turn. Some templates put white space before that token.
        closing = next((index for index, token_id in enumerate(ids) if self._tokenizer.decode([token_id]).strip()), 0)
        if sampled[-1:] == ids[closing : closing + 1] and sampled[-1] in self._tokenizer.added_tokens_decoder:
            return ids[closing + 1 :]
        return ids

    def _render(self, chat: Messages) -> str:
        request = self.request
        options = {**(request.chat_template_kwargs or {}), "add_generation_prompt": True}
        options |= {"continue_final_message": False, "tools": request.tools or None}
        if self._vision:
            chat = separate_images(chat, listed_images(request))[0]
        try:
            return str(self._tokenizer.apply_chat_template(self._template.fit(chat), tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"the chat template refused the environment's messages: {error}") from error

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


async def _run_episode(
    ask: Ask, encoder: TurnEncoder, history: Messages, env: Any, group: int, max_turns: int
) -> tuple[Row, Messages]:
    response = await ask(replace(encoder.request, request_id=None))
    row = Row(group, response.prompt_token_ids, images_in(encoder.request))
    for turn in range(1, max_turns + 1):
        [choice] = response.choices
        row.add_sampled(choice)
        messages = [*history, {"role": "assistant", "content": choice.text}]
        if choice.finish_reason != "stop" or (reply := await _step(env, messages)) is None:
            return row, messages
        if turn == max_turns:
            break
        images = await encoder.read_images(reply)
        between = encoder.ids_between(history, choice.token_ids, reply, images)
        token_ids = [*row.prompt_ids, *row.completion_ids, *between]
        try:
            response = await ask(InferRequest(token_ids=token_ids, images=[*row.images, *images]))
        except ContextFullError:
            break
        row.add_given(between)
        row.images += images
        history = [*messages, *reply]
    row.finish_reason = "length"
    return row, messages


async def _step(env: Any, messages: Messages) -> Messages | None:
    reply = env.step(copy.deepcopy(messages))
    if inspect.isawaitable(reply):
        reply = await reply
    if reply is None:
        return None
    if isinstance(reply, str):
        reply = {"role": "user", "content": reply}
    reply = [reply] if isinstance(reply, Mapping) else reply
    if isinstance(reply, list) and reply[: len(messages)] == messages:  # it appended to what it was given
        reply = reply[len(messages) :]
    if not (reply and isinstance(reply, list | tuple) and all(isinstance(m, Mapping) and "role" in m for m in reply)):
        raise checks.refusal("what env.step returns", "one or more new messages, or None to end", reply)
    return [
        dict(message) if has_images(InferRequest([message])) else {**message, "content": text_of(message)}
        for message in reply
    ]


def _needs_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # it has no signature
        pass
    return False


def _run_to_end(work: Coroutine[Any, Any, T]) -> T:
    """If one episode raises, the loop's shutdown cancels the others, and so their requests."""
    if not _in_event_loop():
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # leaves the thread's own loop as it is
            return runner.run(work)

    # As in a notebook, where this thread's loop is busy calling us.
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def run() -> T:
        with asyncio.Runner(loop_factory=lambda: loop):
            return loop.run_until_complete(task)

    with ThreadPoolExecutor(1, thread_name_prefix="swiftlite-episodes") as thread:
        try:
            return result_of(thread.submit(run))
        finally:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(task.cancel)


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
