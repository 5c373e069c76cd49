"""For scripts that call `model.generate` themselves and stream what it gives."""

from __future__ import annotations

from collections.abc import Sequence
from queue import Queue
from typing import TYPE_CHECKING, Any, Self

from infer_engines.streamer import TokenStreamer
from swiftlite.compat.refusals import refusal
from swiftlite.compat.template import Template, checked_template

if TYPE_CHECKING:
    from torch import Tensor


class InferStreamer:
    """One answer's text as ms-swift gives it: with stop strings and special tokens, all but those that end a turn."""

    def __init__(self, template: Template, **decode_kwargs: Any) -> None:
        skip_special_tokens = decode_kwargs.pop("skip_special_tokens", False)
        request = decode_kwargs.pop("template_inputs", None)  # it may have a response prefix of its own
        for name, value in decode_kwargs.items():
            if value:
                raise refusal(name, "of the options for decoding, InferStreamer takes only skip_special_tokens")
        template = checked_template(template)
        hidden = template.end_ids | template.vocabulary.special_ids if skip_special_tokens else template.end_ids
        self._streamer = TokenStreamer(template.vocabulary, hidden_ids=hidden)
        self._opening = template.prompting.answer("", request and request.chat_template_kwargs)
        self._tokens_read = 0

    def get_printable_text(self, raw_tokens: Sequence[int], is_finished: bool) -> str:
        """Takes all of the answer's ids so far, and returns the text that earlier calls have not."""
        text = self._opening + "".join(self._streamer.push(int(token)) for token in raw_tokens[self._tokens_read :])
        self._opening, self._tokens_read = "", len(raw_tokens)
        return text + self._streamer.flush() if is_finished else text


class TokensIteratorStreamer:
    """The `streamer` of a `generate` on another thread. It yields the prompt, and then each step's ids."""

    def __init__(self) -> None:
        self.queue: Queue[Tensor | None] = Queue()

    def put(self, value: Tensor) -> None:
        self.queue.put(value)

    def end(self) -> None:
        self.queue.put(None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Tensor:
        if (token_ids := self.queue.get()) is None:
            self.end()  # or reading again would wait for ever
            raise StopIteration
        return token_ids


class LogitsStreamer:
    """A logits processor that changes nothing, and puts each step's scores on `queue`."""

    def __init__(self) -> None:
        self.queue: Queue[Tensor] = Queue()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.queue.put(scores)
        return scores
