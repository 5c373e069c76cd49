"""A request in flight: takes a backend's outputs and builds what the caller gets."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from infer_engines.backends.base import GenerateJob, Job, ScoreJob, Scores, Token
from infer_engines.errors import EngineError, SwiftliteError
from infer_engines.responses import (
    Choice,
    ChunkChoice,
    FinishReason,
    InferChunk,
    InferResponse,
    Logprobs,
    Message,
    RoutedExperts,
    TokenLogprob,
    TopLogprob,
    Usage,
)
from infer_engines.streamer import TokenStreamer
from infer_engines.tokenization.tool_calls import CallFormat, CallReader, ToolCall
from infer_engines.tokenization.vocabulary import Vocabulary


class RequestState(ABC):
    """Changed only on the engine's thread. Sends its results, or one error, to `deliver`."""

    deliver: Callable[[Any], None]
    prepare: Callable[[], Job] | None = None  # reads its images, and makes the job that replaces the provisional one
    hidden_ids: frozenset[int] = frozenset()  # the tokens that add nothing to the text
    continues_text = False  # whether the answer follows raw text, rather than starts a message

    def __init__(self, request_id: str, job: Job, sequences: int) -> None:
        self.request_id = request_id
        self.job = job
        self.sequences = sequences
        self.tokens = 0
        self.done = False

    @abstractmethod
    def accept(self, output: Any, weight_version: int) -> int | None:
        """Returns the index of a sample that ended here, which the backend must be told to drop."""

    @abstractmethod
    def abort(self) -> None: ...

    def adopt(self, prepared: Job) -> None:
        self.job, self.prepare = prepared, None

    def fail(self, error: SwiftliteError) -> None:
        error.request_id = self.request_id
        self._finish(error)

    def _finish(self, result: object) -> None:
        if not self.done:
            self.done = True
            self.deliver(result)


class ScoreState(RequestState):
    job: ScoreJob

    def __init__(self, request_id: str, job: ScoreJob, vocabulary: Vocabulary | None = None) -> None:
        """With a vocabulary, each position becomes a `TokenLogprob` and not a float."""
        super().__init__(request_id, job, sequences=1)
        self._vocabulary = vocabulary
        self._positions: list[float | TokenLogprob] = []

    @property
    def wanted(self) -> int:
        return len(self.job.token_ids) - self.job.start

    def adopt(self, prepared: Job) -> None:
        super().adopt(prepared)
        if not self.wanted:
            self._finish([])

    def accept(self, output: Scores, weight_version: int) -> None:
        if (vocabulary := self._vocabulary) is None:
            self._positions += output.logprobs
        else:
            first, count = self.job.start + self.tokens, len(output.logprobs)
            tops = output.top_logprobs if self.job.top_logprobs else [[]] * count
            entries = zip(self.job.token_ids[first : first + count], output.logprobs, tops, strict=True)
            self._positions += [_entry(vocabulary, *entry) for entry in entries]
        self.tokens = len(self._positions)
        if self.tokens == self.wanted:
            self._finish(self._positions)

    def abort(self) -> None:
        self.fail(EngineError("scoring was aborted"))


@dataclass
class _Answer:
    streamer: TokenStreamer
    reader: CallReader | None
    texts: list[str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def message(self) -> Message:
        return Message("assistant", "".join(self.contents), self.calls or None)


class GenerateState(RequestState):
    job: GenerateJob

    def __init__(
        self,
        request_id: str,
        job: GenerateJob,
        *,
        model: str,
        vocabulary: Vocabulary,
        continues_text: bool,
        streaming: bool,
        calls: CallFormat | None = None,
    ) -> None:
        super().__init__(request_id, job, sequences=job.decoding.n)
        self.continues_text = continues_text
        self._decoding = decoding = job.decoding
        self._model = model
        self._vocabulary = vocabulary
        self._streaming = streaming
        self._unfinished = decoding.n
        self._cached_tokens = 0
        hidden = vocabulary.special_ids.union(decoding.stop_token_ids) if decoding.skip_special_tokens else frozenset()
        self.hidden_ids = hidden
        readers = calls.readers(vocabulary, job.token_ids, hidden, decoding.n) if calls else [None] * decoding.n
        self._answers = [
            _Answer(TokenStreamer(vocabulary, decoding.stop, hidden_ids=hidden, continues_text=continues_text), reader)
            for reader in readers
        ]

    def accept(self, output: Token, weight_version: int) -> int | None:
        answer = self._answers[output.index]
        if answer.finish_reason is not None:
            return None
        if self.tokens == 0:
            self._cached_tokens = output.cached_tokens
        self.tokens += 1
        answer.tokens.append(output)
        answer.weight_versions.append(weight_version if output.weight_version is None else output.weight_version)
        text = answer.streamer.push(output.token_id, may_stop=len(answer.tokens) > self.job.min_tokens)
        self._advance(output.index, text, output.token_id, "stop" if answer.streamer.stopped else output.finish_reason)
        return output.index if answer.streamer.stopped else None

    def abort(self) -> None:
        for index, answer in enumerate(self._answers):
            if answer.finish_reason is None:
                self._advance(index, "", None, "abort")

    def _advance(self, index: int, text: str, token_id: int | None, finish_reason: FinishReason | None) -> None:
        answer = self._answers[index]
        if finish_reason is not None:
            text += answer.streamer.flush()
            answer.finish_reason = finish_reason
            self._unfinished -= 1
        content, calls = text, list[ToolCall]()
        if answer.reader:
            content, calls = answer.reader.push(token_id, text, finish_reason, is_cut=answer.streamer.stopped)
        answer.texts.append(text)
        answer.contents.append(content)
        answer.calls += calls
        if self._streaming:
            fields = self._token_fields(answer, start=len(answer.tokens) - (token_id is not None))
            delta = Message("assistant", content, calls or None)
            choices = [ChunkChoice(index, delta, finish_reason, text=text, **fields)]
            if self._unfinished:
                self.deliver(InferChunk(self.request_id, self._model, choices, usage=None))
            else:
                self._finish(InferChunk(self.request_id, self._model, choices, self._usage()))
        elif not self._unfinished:
            self._finish(self._response())

    def _response(self) -> InferResponse:
        choices = [
            Choice(index, answer.message(), reason, text="".join(answer.texts), **self._token_fields(answer, start=0))
            for index, answer in enumerate(self._answers)
            if (reason := answer.finish_reason)
        ]
        return InferResponse(self.request_id, self._model, list(self.job.token_ids), choices, self._usage())

    def _usage(self) -> Usage:
        prompt_tokens = len(self.job.token_ids)
        return Usage(prompt_tokens, self.tokens, prompt_tokens + self.tokens, self._cached_tokens)

    def _token_fields(self, answer: _Answer, start: int) -> dict[str, Any]:
        tokens, mode = answer.tokens[start:], self._decoding.logprobs_mode
        return {
            "token_ids": [token.token_id for token in tokens],
            "token_logprobs": [token.logprob for token in tokens] if mode else None,
            "weight_versions": answer.weight_versions[start:],
            "logprobs": Logprobs([self._describe(token) for token in tokens], mode) if mode else None,
            "sampling_mask": [token.sampling_mask for token in tokens] if self._decoding.return_sampling_mask else None,
            "routed_experts": _routed_experts(tokens) if self._decoding.return_routed_experts else None,
        }

    def _describe(self, token: Token) -> TokenLogprob:
        return _entry(self._vocabulary, token.token_id, token.logprob, token.top_logprobs)


def _routed_experts(tokens: list[Token]) -> RoutedExperts:
    parts = [token.routing for token in tokens if token.routing]
    if not parts:
        return RoutedExperts()
    return RoutedExperts(b"".join(part.data for part in parts), parts[0].layers, parts[0].top_k)


def _entry(vocabulary: Vocabulary, token_id: int, logprob: Any, top: list[tuple[int, float]]) -> TokenLogprob:
    def fields(token_id: int, logprob: float) -> tuple[str, int, float, list[int]]:
        piece = vocabulary.piece(token_id)
        return piece.decode(errors="replace"), token_id, logprob, list(piece)

    return TokenLogprob(*fields(token_id, logprob), [TopLogprob(*fields(*rival)) for rival in top])
