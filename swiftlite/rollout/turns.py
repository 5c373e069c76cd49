"""The ids that a chat template puts between one sampled turn and the next."""

from typing import Any

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.requests import InferRequest

Messages = list[dict[str, Any]]

_STAND_IN = "XQZsampledturnZQX"


def ids_between(
    tokenizer: Any, request: InferRequest, history: Messages, sampled: list[int], reply: Messages
) -> list[int]:
    """What follows `sampled`, the assistant's turn after `history`: its ending, the reply, and the next one's opening.

    Rendering the conversation afresh would not do: text does not always encode to the ids that it was decoded from,
    and some templates rewrite earlier turns.
    """
    options = {**(request.chat_template_kwargs or {}), "add_generation_prompt": True, "continue_final_message": False}
    chat = [*history, {"role": "assistant", "content": _STAND_IN}, *reply]
    try:
        text = tokenizer.apply_chat_template(chat, tools=request.tools or None, tokenize=False, **options)
    except Exception as error:  # a template can raise anything
        raise InvalidRequestError(f"the chat template refused the environment's messages: {error}") from error
    if text.count(_STAND_IN) != 1:
        raise UnsupportedError("the chat template does not show an earlier answer as it was, so it cannot run episodes")
    after = text.partition(_STAND_IN)[2]

    def encode(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    # Encoded behind some text, since SentencePiece puts a space before whatever comes first.
    lead, whole = encode(_STAND_IN), encode(_STAND_IN + after)
    ids = whole[len(lead) :] if whole[: len(lead)] == lead else encode(after)
    # The model has usually closed its own turn. Some templates put white space before that token.
    closing = next((index for index, token_id in enumerate(ids) if tokenizer.decode([token_id]).strip()), 0)
    if sampled[-1:] == ids[closing : closing + 1] and sampled[-1] in tokenizer.added_tokens_decoder:
        return ids[closing + 1 :]
    return ids
