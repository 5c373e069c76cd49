"""A request in flight: takes a backend's outputs and builds what the caller gets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from infer_engines.backends.base import GenerateJob, Job, ScoreJob, Scores, Token
from infer_engines.errors import EngineError, SwiftliteError
from infer_engines.responses import (
    Choice,
    ChunkChoice,
    FinishReason,
    InferChunk,
    InferResponse,
    LogprobColumns,
    Message,
    RoutedExperts,
    TokenLogprob,
    TopPairs,
    Usage,
    lazy_logprobs,
)
from infer_engines.sampling.jobs import Decoding, Routing
from infer_engines.streamer import TokenStreamer
from infer_engines.tokenization.message_reader import MessageReader, SpecialTokens
from infer_engines.tokenization.reasoning import Reasoning, Thought
from infer_engines.tokenization.tool_calls import CallFormat, ToolCall
from infer_engines.tokenization.vocabulary import Vocabulary


class RequestState(ABC):
    """Changed only on the engine's thread. Sends its results, or one error, to `deliver`."""

    deliver: Callable[[Any], None]
    prepare: Callable[[], Job] | None = None  # reads its images or compiles its grammar, and makes the final job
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
            token_ids = self.job.token_ids[first : first + count]
            tops = output.top_logprobs if self.job.top_logprobs else None
            self._positions += _columns(vocabulary, token_ids, output.logprobs, tops).entries()
        self.tokens = len(self._positions)
        if self.tokens == self.wanted:
            self._finish(self._positions)

    def abort(self) -> None:
        self.fail(EngineError("scoring was aborted"))


@dataclass(slots=True)
class _Answer:
    """It keeps columns and not the tokens themselves, which every full garbage collection would have to visit."""

    streamer: TokenStreamer
    reader: MessageReader | None
    thought: Thought | None  # under a budget. It repeats the sampler's steps, and so knows which tokens were forced
    texts: list[str] = field(default_factory=list)
    contents: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Any] = field(default_factory=list)
    weight_versions: list[int] = field(default_factory=list)
    # These four stay empty unless the request asks for them.
    tops: list[TopPairs] = field(default_factory=list)
    sampling_masks: list[list[int] | None] = field(default_factory=list)
    routings: list[Routing | None] = field(default_factory=list)
    forced: list[bool] = field(default_factory=list)
    finish_reason: FinishReason | None = None

    def message(self) -> Message:
        return Message("assistant", "".join(self.contents), self.calls or None, "".join(self.thoughts) or None)


class GenerateState(RequestState):
    job: GenerateJob

    def __init__(
        self,
        request_id: str,
        job: GenerateJob,
        *,
        model: str,
        vocabulary: Vocabulary,
        reasoning: Reasoning,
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
        reads = bool(calls or decoding.split_reasoning)
        self._decodes_late = not (streaming or decoding.stop or reads)  # nobody reads the text before its end
        self._unfinished = decoding.n
        self._cached_tokens = 0
        self.hidden_ids = hidden = hidden_ids(decoding, vocabulary)
        readers = self._readers(reasoning, calls) if reads else [None] * decoding.n
        streamer = partial(
            TokenStreamer,
            hidden_ids=hidden,
            continues_text=continues_text,
            includes_stop=decoding.include_stop_str_in_output,
        )
        if thought := job.thought and job.thought.copy():
            for token_id in job.answer_so_far:
                thought.push(token_id, vocabulary)
        self._answers = [
            _Answer(streamer(vocabulary, decoding.stop), reader, thought and thought.copy()) for reader in readers
        ]

    def _readers(self, reasoning: Reasoning, calls: CallFormat | None) -> Sequence[MessageReader | None]:
        prompt, n, splits = self.job.token_ids, self._decoding.n, self._decoding.split_reasoning
        begun = "".join(reasoning.begun(prompt))
        specials = partial(SpecialTokens, self._vocabulary, self.hidden_ids, continues_text=self.continues_text)
        call_readers = calls.readers(self._vocabulary, prompt, n) if calls else [None] * n
        return [MessageReader(specials(), reasoning.form, begun, each, splits=splits) for each in call_readers]

    def accept(self, output: Token, weight_version: int) -> int | None:
        answer = self._answers[output.index]
        if answer.finish_reason is not None:
            return None
        if self.tokens == 0:
            self._cached_tokens = output.cached_tokens
        self.tokens += 1
        answer.token_ids.append(output.token_id)
        answer.logprobs.append(output.logprob)
        answer.weight_versions.append(weight_version if output.weight_version is None else output.weight_version)
        decoding = self._decoding
        if decoding.top_logprobs:
            answer.tops.append(tuple(output.top_logprobs))  # the collector stops tracking a tuple of numbers
        if decoding.return_sampling_mask:
            answer.sampling_masks.append(output.sampling_mask)
        if decoding.return_routed_experts:
            answer.routings.append(output.routing)
        if answer.thought:
            answer.forced.append(answer.thought.forced_id is not None)
            answer.thought.push(output.token_id, self._vocabulary)
        if self._decodes_late:
            if output.finish_reason is not None:
                self._advance(output.index, "", output.token_id, output.finish_reason)
            return None
        text = answer.streamer.push(output.token_id, may_stop=len(answer.token_ids) > self.job.min_tokens)
        self._advance(output.index, text, output.token_id, "stop" if answer.streamer.stopped else output.finish_reason)
        return output.index if answer.streamer.stopped else None

    def abort(self) -> None:
        for index, answer in enumerate(self._answers):
            if answer.finish_reason is None:
                self._advance(index, "", None, "abort")

    def _advance(self, index: int, text: str, token_id: int | None, finish_reason: FinishReason | None) -> None:
        answer = self._answers[index]
        if finish_reason is not None:
            if self._decodes_late:
                text = answer.streamer.push_all(answer.token_ids)
            text += answer.streamer.flush()
            answer.finish_reason = finish_reason
            self._unfinished -= 1
        delta = None
        if answer.reader:
            delta = answer.reader.push(token_id, text, finish_reason, is_cut=answer.streamer.stopped)
            answer.thoughts.append(delta.reasoning_content or "")
            answer.calls += delta.tool_calls or ()
        answer.texts.append(text)
        answer.contents.append(delta.content if delta else text)
        if self._streaming:
            fields = self._token_fields(answer, start=len(answer.token_ids) - (token_id is not None))
            choices = [ChunkChoice(index, delta or Message("assistant", text), finish_reason, text=text, **fields)]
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
        decoding, logprobs = self._decoding, None
        if mode := decoding.logprobs_mode:  # of lists of its own, since the caller may change the choice's
            tops = answer.tops[start:] if decoding.top_logprobs else None
            columns = _columns(self._vocabulary, answer.token_ids[start:], answer.logprobs[start:], tops)
            logprobs = lazy_logprobs(columns, mode)
        return {
            "token_ids": answer.token_ids[start:],
            "token_logprobs": answer.logprobs[start:] if mode else None,
            "weight_versions": answer.weight_versions[start:],
            "logprobs": logprobs,
            "sampling_mask": answer.sampling_masks[start:] if decoding.return_sampling_mask else None,
            "routed_experts": _routed_experts(answer.routings[start:]) if decoding.return_routed_experts else None,
            "forced": answer.forced[start:] if answer.thought else None,
        }


def hidden_ids(decoding: Decoding, vocabulary: Vocabulary) -> frozenset[int]:
    if not decoding.skip_special_tokens:
        return frozenset()
    if decoding.include_stop_str_in_output:
        return vocabulary.special_ids.difference(map(vocabulary.special_id_of.get, decoding.stop))
    return vocabulary.special_ids.union(decoding.stop_token_ids)


def _routed_experts(routings: list[Routing | None]) -> RoutedExperts:
    parts = [routing for routing in routings if routing]
    if not parts:
        return RoutedExperts()
    return RoutedExperts(b"".join(part.data for part in parts), parts[0].layers, parts[0].top_k)


def _columns(
    vocabulary: Vocabulary, token_ids: Sequence[int], logprobs: Sequence[float], tops: Sequence[TopPairs] | None
) -> LogprobColumns:
    if tops is None:
        return LogprobColumns(token_ids, logprobs, [()] * len(token_ids), vocabulary.pieces(token_ids))
    rivals = (token_id for top in tops for token_id, _ in top)
    return LogprobColumns(token_ids, logprobs, tops, vocabulary.pieces(chain(token_ids, rivals)))
