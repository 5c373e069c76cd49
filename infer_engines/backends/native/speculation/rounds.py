"""One round of speculation: the drafts for a step, and the model's logits at each of their positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from infer_engines import devices
from infer_engines.backends.base import Token
from infer_engines.backends.native.backend import Pass
from infer_engines.backends.native.scheduler import Scheduler, Sequence, Span, Step
from infer_engines.backends.native.speculation.drafts import Draft
from infer_engines.sampling.sampler import Sampler


@dataclass(eq=False, slots=True)
class Guess:
    """Drafts go to a copy of the sequence, over the same blocks. So no hash and no sample ever sees one."""

    sequence: Sequence
    copy: Sequence
    start: int  # the position of the sequence's last token
    most: int  # drafts
    gave_up: bool = False  # the next draft has failed, or would have ended the sample
    row: int = 0  # of that token's logits, in its pass

    @property
    def drafts(self) -> int:
        return len(self.copy.token_ids) - self.start - 1


class Round:
    def __init__(self, scheduler: Scheduler, step: Step, depth: int, max_model_len: int) -> None:
        """Reserves blocks for up to `depth` drafts behind each of the step's tokens."""
        self._scheduler = scheduler
        self._guesses = [
            self._reserve(span, min(depth, max_model_len - span.end))
            for spans in step.by_adapter().values()
            for span in spans
        ]
        self._passes: list[tuple[Pass, list[Guess]]] = []  # with those whose drafts have been right so far
        self._position = 0  # how many drafts lie before the logits that are next
        self.draft_passes = 0

    @property
    def sequences(self) -> int:
        return len(self._guesses)

    @property
    def drafts(self) -> int:
        return sum(guess.drafts for guess in self._guesses)

    @property
    def drafting(self) -> list[Sequence]:
        """Those that have room for a draft."""
        return [guess.sequence for guess in self._guesses if guess.most]

    @property
    def is_over(self) -> bool:
        return not any(guesses for _, guesses in self._passes)

    def draft(self, model: Draft, sampler: Sampler) -> None:
        """Each token is drawn as the sample's own will be: by its settings and rules, and with the same noise."""
        going_on = [guess for guess in self._guesses if guess.most]
        for guess in going_on:
            guess.copy.drafted = guess.sequence.drafted
        while going_on:
            logits = model.next_logits([guess.copy for guess in going_on])
            tokens = sampler.advance(logits, [sample for guess in going_on if (sample := guess.copy.sample)])
            self.draft_passes += 1
            for guess, token in zip(going_on, tokens, strict=True):
                guess.sequence.drafted = guess.copy.drafted
                if isinstance(token, Token) and token.finish_reason is None:
                    guess.copy.token_ids.append(token.token_id)
                else:
                    guess.most, guess.gave_up = guess.drafts, True
            going_on = [guess for guess in going_on if guess.drafts < guess.most]

    def verifying_step(self) -> Step:
        """With a span for each token, so that it runs on the kernels and the graphs of a step that decodes."""
        spans = [
            Span(guess.copy, position, position + 1, position, ())
            for guess in self._guesses
            for position in range(guess.start, len(guess.copy.token_ids))
        ]
        return Step(spans, tokens=len(spans))

    def take(self, passes: list[Pass]) -> None:
        """Those of `verifying_step`."""
        for each in passes:
            guesses, row = [guess for guess in self._guesses if guess.sequence.job.adapter is each.adapter], 0
            for guess in guesses:
                guess.row, row = row, row + guess.drafts + 1
            self._passes.append((each, guesses))

    def next_passes(self) -> Iterator[Pass]:
        """What the passes of plain decoding would give for the next position."""
        for whole, guesses in self._passes:
            guesses[:] = [guess for guess in guesses if not guess.sequence.has_ended]
            if not guesses:
                continue
            spans = []
            for guess in guesses:
                if self._position:
                    self._scheduler.advance(guess.sequence)
                start = guess.start + self._position
                spans.append(Span(guess.sequence, start, start + 1, start, ()))
            assert whole.logits is not None
            rows = devices.send([guess.row + self._position for guess in guesses], whole.logits.device)
            routing = whole.routing and whole.routing.reporting(spans)
            yield Pass(whole.adapter, spans, whole.logits[rows], routing=routing)

    def compare(self) -> tuple[int, int]:
        """Once the tokens of `next_passes` are read. Returns the number of drafts for them, and of right ones."""
        self._position += 1
        checked = right = 0
        for _, guesses in self._passes:
            checked += sum(
                each.drafts >= self._position or (each.gave_up and not each.sequence.has_ended) for each in guesses
            )
            guesses[:] = [guess for guess in guesses if guess.drafts >= self._position and self._is_right(guess)]
            right += len(guesses)
        return checked, right

    def release(self) -> None:
        for guess in self._guesses:
            self._scheduler.release_reserved(guess.sequence)

    def _is_right(self, guess: Guess) -> bool:
        at = guess.start + self._position
        return guess.sequence.token_ids[at : at + 1] == [guess.copy.token_ids[at]]

    def _reserve(self, span: Span, depth: int) -> Guess:
        sequence, sample = span.sequence, span.sequence.sample
        assert sample is not None
        depth = max(min(depth, sample.job.max_tokens - sample.generated - 1), 0)
        most = self._scheduler.reserve(sequence, span.end + depth) - span.end
        return Guess(
            sequence, replace(sequence, token_ids=[*sequence.token_ids], sample=sample.copy()), span.start, most
        )


def only_decodes(step: Step) -> bool:
    """Whether each of its spans is a token that was sampled, in a block that needs no copy first."""
    return bool(step.spans) and not (step.copies or step.window_copies) and all(map(_decodes, step.spans))


def _decodes(span: Span) -> bool:
    sequence = span.sequence
    return bool(sequence.sample and sequence.sample.generated) and span.start + 1 == len(sequence.token_ids)
