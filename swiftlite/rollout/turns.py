"""An episode's turns: sampled ids read as a message, and an environment's messages written as ids."""

import asyncio
import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.references import has_images, images_of, listed_images, separate_images
from infer_engines.images.vision import PreparedImage
from infer_engines.protocol import InferEngine
from infer_engines.requests import InferRequest
from infer_engines.responses import InferResponse
from infer_engines.streamer import TokenStreamer
from infer_engines.tokenization.chat_template import ChatTemplate, Messages
from infer_engines.tokenization.message_reader import MessageReader, SpecialTokens
from infer_engines.tokenization.reasoning import Reasoning
from infer_engines.tokenization.tool_calls import CallFormat, ToolCall, can_parse_calls
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite.rollout.inputs import images_in, vision_of

_SAMPLED = "XQZsampledturnZQX"
_EARLIER = "XQZearlierturnZQX"
_LAST_TAG = re.compile(r"<[^<>]+>\s*$")


class TurnReader:
    """The engine parses calls only after a chat, and an episode's later prompts are ids."""

    def __init__(self, engine: InferEngine, vocabulary: Vocabulary, request: InferRequest) -> None:
        self._tokenizer = tokenizer = engine.tokenizer
        self._vocabulary = vocabulary
        tools, source = request.tools, _own_template(request)
        self._calls = CallFormat(tokenizer, tools, source) if tools and can_parse_calls(tokenizer, source) else None

    @property
    def parses_calls(self) -> bool:
        return self._calls is not None

    def message(self, response: InferResponse, *, is_cut: bool) -> dict[str, Any]:
        """Its content is all of the text, with any calls and thought, for an environment that reads them itself."""
        [choice] = response.choices
        message: dict[str, Any] = {"role": "assistant", "content": choice.text}
        if choice.message.reasoning_content is not None:
            message["reasoning_content"] = choice.message.reasoning_content
        if self._calls and (calls := self._parse(self._calls, response, is_cut)):
            message["tool_calls"] = [*map(_with_arguments_loaded, calls)]
        return message

    def _parse(self, form: CallFormat, response: InferResponse, is_cut: bool) -> list[ToolCall]:
        [choice] = response.choices
        prompt, reasoning = response.prompt_token_ids, Reasoning(self._tokenizer, self._vocabulary)
        [calls] = form.readers(self._vocabulary, prompt, 1)
        specials = SpecialTokens(self._vocabulary, frozenset(), continues_text=False)
        reader = MessageReader(specials, reasoning.form, "".join(reasoning.begun(prompt)), calls, splits=False)
        text = TokenStreamer(self._vocabulary).push_all(choice.token_ids)
        return reader.push(None, text, choice.finish_reason, is_cut=is_cut).tool_calls or []


class TurnEncoder:
    """The ids that a chat template puts around one episode's sampled turns.

    Rendering the conversation afresh would not do: text does not always encode to the ids that it was decoded from,
    and some templates rewrite or refuse what a model wrote. So the template sees a placeholder for each sampled turn.
    """

    def __init__(self, engine: InferEngine, template: ChatTemplate, request: InferRequest) -> None:
        self._tokenizer, self._vision = engine.tokenizer, vision_of(engine)
        source, self._request = _own_template(request), request
        self._template = ChatTemplate(engine.tokenizer, "the model", source) if source else template
        self._chat: Messages = [dict(message) for message in request.messages or ()]  # type: ignore[arg-type]

    async def read_images(self, reply: Messages) -> Sequence[PreparedImage]:
        if not has_images(request := InferRequest(reply)):
            return ()
        if self._vision is None:
            raise UnsupportedError("the environment replied with an image, and this engine takes none")
        return await asyncio.to_thread(self._vision.prepare, images_of(request))

    def prompt_ids(self) -> list[int]:
        """For an episode that ends before the engine has seen its prompt."""
        return self._encode(self._with_images(self._render(self._chat), images_in(self._request)))

    def check_opening(self, count: int) -> None:
        """The prompt's last `count` messages are the environment's."""
        before, opening = self._chat[:-count], self._chat[-count:]
        _check_traces(self._render([*before, *_marked(opening)]), opening)

    def ids_between(
        self, sampled: list[int], calls: Sequence[ToolCall], reply: Messages, images: Sequence[PreparedImage]
    ) -> list[int]:
        """What follows the model's next turn, `sampled`: its ending, the reply, and the next turn's opening."""
        after = self._with_images(self._add_turn(calls, reply), images)
        # Encoded behind some text, since SentencePiece puts a space before whatever comes first.
        lead, whole = self._encode(_SAMPLED), self._encode(_SAMPLED + after)
        ids = whole[len(lead) :] if whole[: len(lead)] == lead else self._encode(after)
        return ids[self._already_written(sampled, ids) :]

    def _already_written(self, sampled: list[int], ids: list[int]) -> int:
        """The model has usually closed its own turn. That may take several tokens, with white space before them."""
        if sampled[-1] not in ids or sampled[-1] not in self._tokenizer.added_tokens_decoder:
            return 0
        start = next((index for index, token_id in enumerate(ids) if self._tokenizer.decode([token_id]).strip()), 0)
        end = ids.index(sampled[-1]) + 1
        return end if start < end and sampled[start - end :] == ids[start:end] else 0

    def _add_turn(self, calls: Sequence[ToolCall], reply: Messages) -> str:
        """Some templates show a tool's result only after a call, and others cannot show a call."""
        reply = _with_their_calls(reply, calls)
        results = [message for message in reply if message["role"] == "tool"]
        refusals = []
        for answered in [results, []] if results else [[]]:
            try:
                after = self._text_after(answered, reply)
            except (InvalidRequestError, UnsupportedError) as error:
                refusals.append(error)
            else:
                self._chat += [_placeholder(_EARLIER, answered), *reply]
                return after
        raise refusals[-1]

    def _text_after(self, answered: Messages, reply: Messages) -> str:
        turn = _placeholder(_SAMPLED, answered)
        count, rest_of_call = self._rest_of_call(answered) if answered else (1, "")

        def after(reply: Messages) -> str:
            parts = self._render([*self._chat, turn, *reply]).split(_SAMPLED, count)
            if len(parts) <= count or not parts[-1].startswith(rest_of_call):
                raise UnsupportedError(
                    "the chat template does not show an earlier answer as it was, so it cannot run episodes"
                )
            return parts[-1].removeprefix(rest_of_call)

        _check_traces(after(_marked(reply)), reply)
        return after(reply)

    def _rest_of_call(self, answered: Messages) -> tuple[int, str]:
        """How many placeholders the turn shows, and the syntax after the last, which the model has written itself."""

        def parts(results: Messages) -> list[str]:
            return self._render([*self._chat, _placeholder(_SAMPLED, results)], opens_turn=False).split(_SAMPLED)

        *calls, rest = parts(answered)
        if not calls:
            raise UnsupportedError("the chat template shows no tool calls")
        if rest.endswith(ending := parts([])[-1]):
            return len(calls), rest.removesuffix(ending)
        with contextlib.suppress(InvalidRequestError):  # it may take only one call a turn
            if parts(answered * 2)[-1].endswith(ending):  # as DeepSeek V3's does
                raise UnsupportedError("the chat template does not close a turn that has a single call")
        return len(calls), _LAST_TAG.sub("", rest)  # calls end in a token of their own, such as gpt-oss's <|call|>

    def _render(self, chat: Messages, *, opens_turn: bool = True) -> str:
        request = self._request
        options = {**(request.chat_template_kwargs or {}), "add_generation_prompt": opens_turn}
        options |= {"continue_final_message": False, "tools": request.tools or None}
        if self._vision:
            chat = separate_images(chat, listed_images(request))[0]
        try:
            return str(self._tokenizer.apply_chat_template(self._template.fit(chat), tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"the chat template refused the environment's messages: {error}") from error

    def _with_images(self, text: str, images: Sequence[PreparedImage]) -> str:
        return self._vision.expand_text(text, images) if self._vision else text

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def _own_template(request: InferRequest) -> str | None:
    options = request.chat_template_kwargs
    source = options.get("chat_template") if isinstance(options, Mapping) else None
    return source if isinstance(source, str) else None  # the engine refuses anything else


def _with_arguments_loaded(call: ToolCall) -> ToolCall:
    return {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}


def _with_their_calls(reply: Messages, calls: Sequence[ToolCall]) -> Messages:
    """Each tool result with the id and the name of the call that it answers, which some templates print."""
    names = {call["id"]: call["function"]["name"] for call in calls}
    named = {message.get("tool_call_id") for message in reply}
    unanswered = (call_id for call_id in names if call_id not in named)

    def filled(index: int, result: dict[str, Any]) -> dict[str, Any]:
        call_id = result.get("tool_call_id") or next(unanswered, f"call{index:05}")  # Mistral wants nine characters
        return {**result, "tool_call_id": call_id, "name": result.get("name") or names.get(call_id, "unknown")}

    return [filled(index, message) if message["role"] == "tool" else message for index, message in enumerate(reply)]


def _placeholder(text: str, results: Messages) -> dict[str, Any]:
    """A turn of the model's, with a call for each of these tool results."""
    if not results:
        return {"role": "assistant", "content": text}
    calls = [
        {"id": each["tool_call_id"], "type": "function", "function": {"name": each["name"], "arguments": {"x": text}}}
        for each in results
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _mark(index: int) -> str:
    return f"XQZreply{index}ZQX"


def _marked(reply: Messages) -> Messages:
    """With a mark for each text, since a template may trim or escape the real one."""

    def marked(content: Any, mark: str) -> Any:
        return mark if isinstance(content, str) else [*content, {"type": "text", "text": mark}]

    return [{**message, "content": marked(message["content"], _mark(index))} for index, message in enumerate(reply)]


def _check_traces(text: str, reply: Messages) -> None:
    for index, message in enumerate(reply):
        if _mark(index) not in text:
            raise UnsupportedError(
                f"the chat template leaves out the environment's {message['role']!r} message, so the model would "
                "never see it: give the message another role, such as 'user'"
            )
