"""What a reply tells of its prompts: OpenAI's `echo`, and vLLM's `prompt_logprobs`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from infer_engines.engine.engine import Engine
from infer_engines.engine.output_processor import RequestState, ScoreState
from infer_engines.errors import InvalidRequestError
from infer_engines.lora import Adapter
from infer_engines.protocol import Capability
from infer_engines.requests import InferRequest
from infer_engines.responses import LogprobColumns, TokenLogprob
from infer_engines.tokenization.vocabulary import Vocabulary
from swiftlite.server.openai.fields import ApiRequest

# Of one reply. Unlike generated ones, they come all at once, and each sample repeats them at no cost to the client.
MAX_PROMPT_VALUES = 2**21


@dataclass(frozen=True)
class Echo:
    text: str
    tokens: list[TokenLogprob]  # empty without logprobs. Nothing predicts the first, whose logprob is NaN
    offsets: list[int]


def scorings(request: ApiRequest, engine: Engine, adapter: Adapter | None) -> list[ScoreState]:
    """One for each prompt, or none if the request needs no logprobs of them."""
    if request.scored_rivals is None:
        return []
    inputs = engine.core.input_processor
    inputs.require(Capability.SCORE, "logprobs of the prompt")
    return [inputs.scoring(_as_generated(each), 1, 1.0, adapter, request.scored_rivals) for each in request.requests]


def _as_generated(request: InferRequest) -> InferRequest:
    """Scoring alone would open no answer after a chat that ends in the assistant's turn."""
    if request.messages is None:
        return request
    options = request.chat_template_kwargs or {}
    opening = {"add_generation_prompt": not options.get("continue_final_message")}
    return replace(request, chat_template_kwargs={**opening, **options})


def check_size(request: ApiRequest, states: Sequence[RequestState], max_model_len: int) -> None:
    if request.tells_prompts:
        # Images that have not been read may fill the context.
        tokens = sum(max_model_len if state.prepare else len(state.job.token_ids) for state in states)
        values = tokens * request.config.n * (1 + (request.scored_rivals or 0))
        if values > MAX_PROMPT_VALUES:
            raise InvalidRequestError(
                f"the reply could have {values:,} tokens and logprobs of its prompts, and the limit is "
                f"{MAX_PROMPT_VALUES:,}: ask for fewer prompts, samples or likeliest tokens"
            )


def echo_of(
    request: ApiRequest, position: int, token_ids: Sequence[int], scores: list[TokenLogprob], vocabulary: Vocabulary
) -> Echo:
    text = request.requests[position].prompt or vocabulary.decode(token_ids)
    if not request.config.logprobs:
        return Echo(text, [], [])
    first = LogprobColumns(token_ids[:1], [math.nan], [()], vocabulary.pieces(token_ids[:1])).entries()
    rivals = request.config.top_logprobs or 0
    tokens = [replace(token, top_logprobs=token.top_logprobs[:rivals]) for token in (*first, *scores)]
    return Echo(text, tokens, _offsets(text, tokens, vocabulary.special_ids))


def _offsets(text: str, tokens: list[TokenLogprob], special_ids: frozenset[int]) -> list[int]:
    """A tokenizer may add special tokens and spaces that the text does not have."""
    data, at, characters, offsets = text.encode(), 0, 0, []
    for token in tokens:
        offsets.append(characters)
        if not data.startswith(piece := bytes(token.bytes), at):
            piece = b"" if token.token_id in special_ids else piece.removeprefix(b" ")
        characters += sum(byte & 0xC0 != 0x80 for byte in data[at : at + len(piece)])
        at += len(piece)
    return offsets
