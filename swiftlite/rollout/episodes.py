"""Rollouts of several turns against an environment."""

import asyncio
import contextlib
import math
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from infer_engines import checks
from infer_engines.errors import ContextFullError, InvalidRequestError, UnsupportedError
from infer_engines.generation_config import resolve
from infer_engines.protocol import Capability, InferEngine
from infer_engines.requests import AdapterRequest, InferRequest, RequestConfig, RequestLike
from infer_engines.responses import Choice, FinishReason, InferResponse
from infer_engines.sampling.jobs import Decoding
from infer_engines.tokenization.chat_template import ChatTemplate, Messages
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite.rollout.batches import EndReason, RolloutBatch, Row, collate
from swiftlite.rollout.environments import AbortedError, EnvCaller, ToolEnv
from swiftlite.rollout.event_loop import run_to_end
from swiftlite.rollout.inputs import (
    as_requests,
    config_for_step,
    images_in,
    reseeded,
    with_images_read,
    without_other_columns,
)
from swiftlite.rollout.turns import TurnEncoder, TurnReader

_FINISH_REASONS: dict[EndReason, FinishReason] = {
    "done": "stop",
    "cut": "length",
    "max_turns": "length",
    "context": "length",
    "abort": "abort",
    "error": "abort",
}


def run_episodes(
    engine: InferEngine,
    prompts: Iterable[RequestLike | Sequence[Mapping[str, Any]]],
    make_env: Callable[..., Any] | Sequence[Callable[..., Any]],
    config: RequestConfig | None = None,
    *,
    max_turns: int,
    step: int = 0,
    adapter_request: AdapterRequest | None = None,
    timeout: float | None = None,
    return_exceptions: bool = False,
) -> RolloutBatch:
    """`config.n` episodes of each prompt, each with its own `make_env()`, or `make_env(prompt)` if that needs one.

    After each of the model's turns, `env.step(messages)`, plain or async, gets the conversation so far and returns
    the next messages, or None to end the episode, alone or paired with a reward. A list of functions in place of
    `make_env` is the model's tools. With `return_exceptions`, an environment that raises, or that takes more than
    `timeout` seconds for a call, fails only its own row.
    """
    max_turns = checks.integer("max_turns", max_turns, low=1)
    checks.flag("return_exceptions", return_exceptions)
    if timeout is not None:
        timeout = checks.number("timeout", timeout, low=0, high=math.inf, open_low=True)
    config = config_for_step(config, step)
    if config.n > 1 and (config.num_beams or 1) > 1:
        raise InvalidRequestError(f"beam search would give n={config.n} equal episodes: leave num_beams out to sample")
    prompts = list(checks.many("prompts", prompts))
    requests = as_requests(map(without_other_columns, prompts))
    if any(request.messages is None for request in requests):
        raise InvalidRequestError("an episode is a chat, so its prompt must be messages, not raw text or ids")
    if isinstance(make_env, list | tuple):
        tools = ToolEnv(make_env)
        make_env = lambda: tools  # noqa: E731
    if not callable(make_env):
        raise checks.refusal("make_env", "a function or class that makes an environment, or a list of tools", make_env)

    template, vocabulary = ChatTemplate(engine.tokenizer, "the model"), Vocabulary(engine.tokenizer)
    decoding = resolve(config, engine.generation_config, engine.tokenizer)
    run = _Run(engine, template, vocabulary, decoding, adapter_request, max_turns, return_exceptions)
    episodes = [
        _Episode(
            run,
            group,
            requests[group],
            read,
            reseeded(replace(config, n=1), group, index),
            EnvCaller(make_env, prompts[group], timeout),
        )
        for group, read in enumerate(with_images_read(engine, requests))
        for index in range(config.n)
    ]
    run_to_end(_play_all(engine, episodes), on_interrupt=lambda: _stop_calling_envs(episodes))
    if any(episode.env.reward is not None for episode in episodes):
        for episode in episodes:
            episode.row.reward = math.nan if episode.row.finish_reason == "abort" else episode.env.reward or 0.0
    batch = collate(engine, config, [each.row for each in episodes], [each.messages for each in episodes])
    return replace(batch, end_reasons=[each.end_reason for each in episodes], errors=[each.error for each in episodes])


@dataclass(frozen=True)
class _Run:
    """What the episodes of one call share."""

    engine: InferEngine
    template: ChatTemplate
    vocabulary: Vocabulary
    decoding: Decoding
    adapter_request: AdapterRequest | None
    max_turns: int
    return_exceptions: bool


class _EnvFailedError(Exception):
    """Ends one episode, which has kept the cause as its `error`."""


class _Episode:
    def __init__(
        self, run: _Run, group: int, given: InferRequest, read: InferRequest, config: RequestConfig, env: EnvCaller
    ) -> None:
        """`read` is the `given` request with its images read."""
        self._run, self._config, self.env = run, config, env
        self._turn_id = f"episode-{uuid.uuid4().hex}"
        self.request = read
        self.row = Row(group, [])
        self.messages: Messages = [dict(message) for message in given.messages or ()]  # type: ignore[arg-type]
        self.end_reason: EndReason = "error"
        self.error: Exception | None = None

    async def play(self) -> None:
        try:
            self.end_reason = await self._take_turns(await self._open())
        except AbortedError:
            self.end_reason = "abort"
        except _EnvFailedError:
            pass
        except BaseException:
            with contextlib.suppress(Exception):  # it would hide the first error
                await self.env.close()
            raise
        with contextlib.suppress(_EnvFailedError), self._env_may_fail():
            await self.env.close()
        if not self.row.prompt_ids:
            self.row.prompt_ids, self.row.images = self._encoder().prompt_ids(), images_in(self.request)
        self.row.finish_reason = _FINISH_REASONS[self.end_reason]

    def interrupt(self) -> None:
        self.env.interrupt()
        if Capability.ABORT in self._run.engine.capabilities:  # a turn may have been sent just after the abort
            self._run.engine.abort(self._turn_id)

    async def _open(self) -> TurnEncoder:
        """Lets the environment add its messages and tools to the prompt."""
        with self._env_may_fail():
            opening = await self.env.reset()
            [read] = with_images_read(self._run.engine, [InferRequest(opening)])
        self.messages += opening
        chat: list[Any] = [*(self.request.messages or ()), *(read.messages or ())]
        self.request = replace(self.request, messages=chat)
        if isinstance(env := self.env.env, ToolEnv):
            self.request = replace(self.request, tools=_with_schemas(self.request.tools, env.schemas))
        encoder = self._encoder()
        if opening:
            encoder.check_opening(len(opening))
        return encoder

    async def _take_turns(self, encoder: TurnEncoder) -> EndReason:
        row, reader = self.row, TurnReader(self._run.engine, self._run.vocabulary, self.request)
        if isinstance(self.env.env, ToolEnv) and not reader.parses_calls:
            raise UnsupportedError("this model's tool calls cannot be parsed: give its tokenizer a response_template")
        response = await self._ask(self.request)
        row.prompt_ids, row.images = response.prompt_token_ids, images_in(self.request)
        for turn in range(1, self._run.max_turns + 1):
            [choice] = response.choices
            stop = self._stop_in(choice)
            row.add_sampled(choice)
            if not self._config.include_stop_str_in_output:
                row.text = row.text.removesuffix(stop)
            self.messages.append(said := reader.message(response, is_cut=stop in self._run.decoding.stop))
            if choice.finish_reason != "stop":
                return "cut" if choice.finish_reason == "length" else "abort"
            with self._env_may_fail():
                if (reply := await self.env.step(self.messages)) is None:
                    return "done"
                if turn == self._run.max_turns:
                    break
                images = await encoder.read_images(reply)
            between = encoder.ids_between(choice.token_ids, said.get("tool_calls", ()), reply, images)
            token_ids = [*row.prompt_ids, *row.completion_ids, *between]
            if len(token_ids) >= getattr(self._run.engine, "max_model_len", math.inf):
                return "context"  # the engine has another error for a prompt that is many times too long
            try:
                response = await self._ask(InferRequest(token_ids=token_ids, images=[*row.images, *images]))
            except ContextFullError:
                return "context"
            row.add_given(between)
            row.images += images
            self.messages += reply
        return "max_turns"

    async def _ask(self, request: InferRequest) -> InferResponse:
        if self.env.is_aborted:
            raise AbortedError
        request = replace(request, request_id=self._turn_id)
        config = replace(self._config, include_stop_str_in_output=True)
        response = await self._run.engine.infer_async(request, config, adapter_request=self._run.adapter_request)
        if not response.choices[0].token_ids:  # aborted before it began, so the row ends with the turn before
            raise AbortedError
        return response

    def _stop_in(self, choice: Choice) -> str:
        """The stop string or stop token that the text ends in only because a turn keeps it."""
        decoding = self._run.decoding
        stops = [*decoding.stop]
        if decoding.skip_special_tokens and choice.token_ids[-1] in decoding.stop_token_ids:
            stops.append(self._run.vocabulary.decode(choice.token_ids[-1:]))
        return max(filter(choice.text.endswith, stops), key=len, default="") if choice.finish_reason == "stop" else ""

    def _encoder(self) -> TurnEncoder:
        return TurnEncoder(self._run.engine, self._run.template, self.request)

    @contextlib.contextmanager
    def _env_may_fail(self) -> Iterator[None]:
        try:
            yield
        except AbortedError:
            raise
        except Exception as error:
            if not self._run.return_exceptions:
                error.add_note(f"This is an episode of prompt {self.row.group}.")
                raise
            self.error, self.end_reason = self.error or error, "error"
            raise _EnvFailedError from None


def _with_schemas(listed: Sequence[Any] | None, schemas: list[dict[str, Any]]) -> list[Any]:
    """A prompt's own description of a tool wins."""
    own = checks.many("tools", listed or ())
    names = {tool.get("function", tool).get("name") if isinstance(tool, Mapping) else tool.__name__ for tool in own}
    return [*own, *(schema for schema in schemas if schema["function"]["name"] not in names)]


def _stop_calling_envs(episodes: Iterable[_Episode]) -> None:
    for episode in episodes:
        episode.env.is_aborted = True


async def _play_all(engine: InferEngine, episodes: Sequence[_Episode]) -> None:
    loop = asyncio.get_running_loop()

    def on_abort(request_id: str | None) -> None:
        for episode in episodes:
            if request_id in (None, episode.request.request_id):
                episode.env.is_aborted = True  # at once, since a plain `step` may be holding up the loop
                with contextlib.suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(episode.interrupt)

    core = getattr(engine, "core", None)  # a user's wrapper may not forward it
    with core.loop.watching_aborts(on_abort) if core else contextlib.nullcontext():
        tasks = [loop.create_task(episode.play()) for episode in episodes]
        try:
            for task in asyncio.as_completed(tasks):
                await task
        finally:
            for episode, unfinished in zip(episodes, tasks, strict=True):
                if not episode.env.is_closing:
                    unfinished.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
