"""xLLM takes prompts only as text, so it gets a tokenizer in which the text of each id is its number.

With the model's own, ids would change on the way in, as `hel` and `lo` become `hello`. On the way out xLLM would drop
the last ids of an answer that ends inside a character, and the logprobs of tokens that have no text.
"""

import json
from pathlib import Path
from typing import Any

from infer_engines.backends.base import Job, ModelInfo
from infer_engines.errors import UnsupportedError

IMAGE_MODEL_TYPES = ("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")

_MARKER = "<|image_pad|>"  # xLLM repeats this very text for an image of those types
# A prompt with images is taken only as a user's message, and this template gives back its text.
_TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}{% endfor %}"
)


class IdTokenizer:
    def __init__(self, info: ModelInfo, config: Any) -> None:
        from tokenizers import Tokenizer, models, pre_tokenizers

        self._vision = info.vision if config.model_type in IMAGE_MODEL_TYPES else None
        self._delimiters = [getattr(config, f"vision_{end}_token_id", None) for end in ("start", "end")]
        self._video_id = getattr(config, "video_token_id", None)
        self._words = [*map(str, range(info.vocab_size))]
        if self._vision:
            self._words[self._vision.placeholder_id] = _MARKER
        tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(self._words)}, unk_token="0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_tokens([_MARKER] if self._vision else [])
        self._file = tokenizer.to_str()

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_text(self._file)
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))

    def check(self, job: Job) -> None:
        """Refuses ids that would not come out of the text as they went in."""
        if self._vision is None:
            return
        ids, starts = job.token_ids, self._vision.starts(job.token_ids, job.images) if job.images else []
        bounds = [[at - 1, at + len(image.body)] for at, image in zip(starts, job.images, strict=True)]
        found = [[at for at, token_id in enumerate(ids) if token_id == mark] for mark in self._delimiters]
        if found != [[pair[side] for pair in bounds] for side in (0, 1)] or self._video_id in ids:
            raise UnsupportedError(
                "the xllm backend takes prompts as text, and these ids would not survive the round trip: xLLM finds "
                f"images between the ids {self._delimiters[0]} and {self._delimiters[1]}, which must be around each "
                "one and nowhere else, and the prompt must have no video token"
            )

    def text(self, job: Job) -> str:
        """With one marker for each image."""
        words = [self._words[token_id] for token_id in job.token_ids]
        if self._vision and job.images:
            places = zip(self._vision.starts(job.token_ids, job.images), job.images, strict=True)
            for start, image in reversed([*places]):
                words[start : start + len(image.body)] = [_MARKER]
        return " ".join(words)
