"""The ids that a chat template puts between one sampled turn and the next."""

import asyncio
from collections.abc import Sequence

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.references import has_images, images_of, listed_images, separate_images
from infer_engines.images.vision import PreparedImage
from infer_engines.protocol import InferEngine
from infer_engines.requests import InferRequest
from infer_engines.tokenization.chat_template import ChatTemplate, Messages
from swiftlite.rollout.images import vision_of

_STAND_IN = "XQZsampledturnZQX"


class Turns:
    """Of the episodes that start from `request`."""

    def __init__(self, engine: InferEngine, request: InferRequest) -> None:
        self.request = request
        self._tokenizer = engine.tokenizer
        self._template = ChatTemplate(engine.tokenizer, "the model")
        self._vision = vision_of(engine)

    async def read_images(self, reply: Messages) -> Sequence[PreparedImage]:
        if not has_images(request := InferRequest(reply)):
            return ()
        if self._vision is None:
            raise UnsupportedError("the environment replied with an image, and this engine takes none")
        return await asyncio.to_thread(self._vision.prepare, images_of(request))

    def ids_between(
        self, history: Messages, sampled: list[int], reply: Messages, images: Sequence[PreparedImage]
    ) -> list[int]:
        """What follows `sampled`, the assistant's turn after `history`: its ending, the reply, and the next opening.

        Rendering the conversation afresh would not do: text does not always encode to the ids that it was decoded
        from, and some templates rewrite earlier turns.
        """
        text = self._render([*history, {"role": "assistant", "content": _STAND_IN}, *reply])
        if text.count(_STAND_IN) != 1:
            raise UnsupportedError(
                "the chat template does not show an earlier answer as it was, so it cannot run episodes"
            )
        after = text.partition(_STAND_IN)[2]
        after = self._vision.expand_text(after, images) if self._vision else after
        # Encoded behind some text, since SentencePiece puts a space before whatever comes first.
        lead, whole = self._encode(_STAND_IN), self._encode(_STAND_IN + after)
        ids = whole[len(lead) :] if whole[: len(lead)] == lead else self._encode(after)
        # The model has usually closed its own turn. Some templates put white space before that token.
        closing = next((index for index, token_id in enumerate(ids) if self._tokenizer.decode([token_id]).strip()), 0)
        if sampled[-1:] == ids[closing : closing + 1] and sampled[-1] in self._tokenizer.added_tokens_decoder:
            return ids[closing + 1 :]
        return ids

    def _render(self, chat: Messages) -> str:
        request = self.request
        options = {**(request.chat_template_kwargs or {}), "add_generation_prompt": True}
        options |= {"continue_final_message": False, "tools": request.tools or None}
        if self._vision:
            chat = separate_images(chat, listed_images(request))[0]
        try:
            return str(self._tokenizer.apply_chat_template(self._template.fit(chat), tokenize=False, **options))
        except Exception as error:  # a template can raise anything
            raise InvalidRequestError(f"the chat template refused the environment's messages: {error}") from error

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
