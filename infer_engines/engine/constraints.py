"""Makes a request's constraint, off the engine's thread: its compiled grammar, and the thought that may precede it."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from importlib.util import find_spec

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.models.spec import ModelInfo
from infer_engines.sampling.constraints import lark, trial
from infer_engines.sampling.constraints.grammars import Constraint, Grammars
from infer_engines.sampling.jobs import Decoding
from infer_engines.tokenization.reasoning import Reasoning, form_in_vocabulary

_TO_LARK = {
    "json_schema": lark.of_json_schema,
    "regex": lark.of_regex,
    "choice": lark.of_choice,
    "grammar": lark.of_grammar,
}


class Constraints:
    def __init__(self, info: ModelInfo, reasoning: Reasoning) -> None:
        self._info, self._reasoning = info, reasoning
        self._grammars = Grammars(info.tokenizer, info.vocab_size)

    def of(self, decoding: Decoding, prompt: Sequence[int]) -> Constraint | None:
        if (kind := decoding.constrained_by) is None:
            return None
        if decoding.num_beams > 1:
            raise UnsupportedError(f"beam search cannot follow {kind}: set num_beams=1")
        if find_spec("llguidance") is None:
            raise UnsupportedError(f"{kind} needs a package: pip install llguidance")
        text = _TO_LARK[kind](getattr(decoding, kind))  # type: ignore[operator]
        if reason := trial.why_unsafe(text, self._info.vocab_size):
            raise InvalidRequestError(f"{kind} cannot be compiled: {reason}")
        try:
            grammar = self._grammars.compile(text)
        except InvalidRequestError as error:
            raise InvalidRequestError(f"{kind} cannot be compiled: {error}") from None
        constraint = Constraint(text, grammar.tokens.tokenizer.eos_token, compiled=grammar)
        thought = self._reasoning.follow(() if self._info.is_encoder_decoder else prompt)
        phase = thought.phase
        thinks = self._has_thoughts or decoding.split_reasoning or decoding.max_reasoning_tokens is not None
        if phase == "answer" or (phase == "start" and not thinks):
            return constraint
        close = self._reasoning.form.close.encode()
        grammar.tokens.overshooting(close, 0)  # reads the whole vocabulary, once, and better here than in a step
        return replace(constraint, phase=phase, markers=self._markers, close=close, tail=thought.held.encode())

    @cached_property
    def _has_thoughts(self) -> bool:
        return self._reasoning.is_in_template or form_in_vocabulary(self._info.tokenizer) is not None

    @cached_property
    def _markers(self) -> dict[str, dict[tuple[int, ...], str]]:
        form = self._reasoning.form
        spaced = [f" {form.open}"] if any(header.startswith(" ") for header in form.headers) else []
        start = dict.fromkeys([form.open, *spaced], "thought") | dict.fromkeys(form.headers, "answer")
        between = {form.turn: "start"} | start if form.turn else {"\n\n": "answer", "\n": "line break"}
        phases = {"start": start, "between": between, "line break": {"\n": "answer"}}
        tokenizer = copy.deepcopy(self._info.tokenizer)  # `encode` resets a truncation that others may use
        encode = partial(tokenizer.encode, add_special_tokens=False)
        return {phase: {tuple(encode(text)): to for text, to in ways.items()} for phase, ways in phases.items()}
