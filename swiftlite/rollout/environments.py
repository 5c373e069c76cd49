"""Calls a user's environment and checks what it returns, and makes one out of plain functions."""

import asyncio
import contextlib
import contextvars
import copy
import inspect
import json
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from functools import partial
from typing import Any

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.images.references import has_images
from infer_engines.requests import InferRequest
from infer_engines.tokenization.chat_template import Messages, text_of

_has_timeout = contextvars.ContextVar("has_timeout", default=False)  # of the episode whose task this is


class ToolEnv:
    """Runs the model's calls to `tools`. A turn without a call ends the episode, with `reward(messages)` if given."""

    def __init__(self, tools: Iterable[Callable[..., Any]], reward: Callable[[Messages], Any] | None = None) -> None:
        from transformers.utils import get_json_schema

        if not (reward is None or callable(reward)):
            raise checks.refusal("reward", "a function of the messages", reward)
        self.reward = reward or getattr(self, "reward", None)  # a subclass may have it as a method
        self.schemas: list[dict[str, Any]] = []
        self._functions: dict[str, Callable[..., Any]] = {}
        for tool in checks.many("tools", tools):
            if not (inspect.isfunction(tool) or inspect.ismethod(tool)):
                raise checks.refusal("a tool", "a function or a method", tool)
            if tool.__name__ in self._functions:
                raise InvalidRequestError(f"two tools have the name {tool.__name__!r}")
            try:
                self.schemas.append(get_json_schema(tool))
            except Exception as error:  # transformers' errors here have no common base
                raise InvalidRequestError(f"{tool.__name__} cannot be described to the model: {error}") from None
            self._functions[tool.__name__] = tool
        if not self.schemas:
            raise InvalidRequestError("there are no tools")

    async def step(self, messages: Messages) -> Any:
        if calls := messages[-1].get("tool_calls"):
            return [await self._answer(call["id"], **call["function"]) for call in calls]
        return None if self.reward is None else (None, await _result_of(partial(self.reward, messages)))

    async def _answer(self, call_id: str, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            if name not in self._functions:
                raise LookupError(f"there is no tool {name!r}")
            result = await _awaited(await _in_thread(partial(self._functions[name], **arguments)))
        except Exception as error:  # the model chose the arguments, so it gets to read what came of them
            result = f"{type(error).__name__}: {error}"
        if not (isinstance(result, str) or has_images(InferRequest([{"content": result}]))):
            result = json.dumps(result, ensure_ascii=False, default=str)
        return {"role": "tool", "name": name, "tool_call_id": call_id, "content": result}


class AbortedError(Exception):
    """The episode was aborted while its environment had the turn."""


class EnvCaller:
    """One episode's environment, whose methods it calls on the episode's own task."""

    def __init__(self, make_env: Callable[..., Any], prompt: object, timeout: float | None) -> None:
        self._make_env, self._prompt, self._timeout = make_env, prompt, timeout
        self._deadline: asyncio.Timeout | None = None
        self.env: Any = None
        self.reward: float | None = None
        self.is_aborted = self.is_closing = False

    async def reset(self) -> Messages:
        """Makes the environment, and returns the messages that it adds to the prompt."""
        self.env = self._make_env(self._prompt) if _needs_an_argument(self._make_env) else self._make_env()
        if isinstance(self.env, ToolEnv) and self.env.reward:
            self.reward = 0.0
        await asyncio.sleep(0)  # so that making the other environments does not count towards this one's timeout
        if not callable(reset := getattr(self.env, "reset", None)):
            return []
        if _takes_any_keyword(reset):
            reset = partial(reset, **self._prompt if isinstance(self._prompt, Mapping) else {"prompt": self._prompt})
        elif _needs_an_argument(reset):
            reset = partial(reset, self._prompt)
        opening = await self._call("reset", reset)
        return [] if opening is None else _as_messages("reset", opening, [])

    async def step(self, messages: Messages) -> Messages | None:
        reply = await self._call("step", partial(self.env.step, copy.deepcopy(messages)))
        if isinstance(reply, tuple) and len(reply) == 2 and hasattr(reply[1], "__float__"):
            reply, reward = reply[0], float(reply[1])
            if not math.isfinite(reward):
                raise checks.refusal("the reward that env.step returns", "a finite number", reward)
            self.reward = (self.reward or 0.0) + reward
        return None if reply is None else _as_messages("step", reply, messages)

    async def close(self) -> None:
        self.is_closing = True
        if callable(close := getattr(self.env, "close", None)):
            await self._call("close", close)

    def interrupt(self) -> None:
        """Ends the wait for `reset` or `step`, once `is_aborted` is set."""
        if self._deadline and not self._deadline.expired() and not self.is_closing:
            self._deadline.reschedule(0)

    async def _call(self, name: str, method: Callable[[], Any]) -> Any:
        if self.is_aborted and not self.is_closing:
            raise AbortedError
        _has_timeout.set(self._timeout is not None)
        try:
            async with asyncio.timeout(self._timeout) as deadline:
                self._deadline = deadline
                return await _result_of(method)
        except TimeoutError:
            if not deadline.expired():
                raise
            if self.is_aborted and not self.is_closing:
                raise AbortedError from None
            raise TimeoutError(f"env.{name} took longer than timeout={self._timeout:g} seconds") from None
        finally:
            self._deadline = None


def _as_messages(method: str, reply: Any, given: Messages) -> Messages:
    if isinstance(reply, str):
        reply = {"role": "user", "content": reply}
    reply = [reply] if isinstance(reply, Mapping) else reply
    if isinstance(reply, list) and reply[: len(given)] == given:  # it appended to what it was given
        reply = reply[len(given) :]
    if not (reply and isinstance(reply, list | tuple) and all(isinstance(m, Mapping) and "role" in m for m in reply)):
        ending = " to end, alone or paired with a reward" if method == "step" else ""
        raise checks.refusal(f"what env.{method} returns", f"one or more new messages, or None{ending}", reply)
    return [
        dict(message) if has_images(InferRequest([message])) else {**message, "content": text_of(message)}
        for message in reply
    ]


async def _result_of(function: Callable[[], Any]) -> Any:
    """Only a timeout moves a plain function to a thread, since it need not be safe there."""
    return await _awaited(await _in_thread(function) if _has_timeout.get() else function())


async def _awaited(result: Any) -> Any:
    return await result if inspect.isawaitable(result) else result


async def _in_thread(function: Callable[[], Any]) -> Any:
    """On a daemon thread of its own. In a pool, a call that never returns would hold up others, and Python's exit."""
    if inspect.iscoroutinefunction(function):
        return function()
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(function())
        except StopIteration as error:  # which an asyncio future cannot hold
            outcome.set_exception(RuntimeError(f"the function raised {error!r}"))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(run,), name="swiftlite-env", daemon=True).start()
    return await asyncio.wrap_future(outcome)


def _needs_an_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return True
    except ValueError:  # it has no signature
        pass
    return False


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    with contextlib.suppress(ValueError):
        return any(each.kind is each.VAR_KEYWORD for each in inspect.signature(function).parameters.values())
    return False
