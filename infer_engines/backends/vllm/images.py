"""A prompt with images in the form that vLLM's own preprocessing leaves it, so that it keeps our ids and pixels."""

import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.images.vision import PreparedImage, Vision

_RESIZING_GAP = 0.05  # between two libraries' normalised pixels. More, and the model wants them in another form


@dataclass(frozen=True)
class _ImageInputs:
    inputs: Any  # a `MultiModalKwargsItem`
    place: Any  # a `PlaceholderRange`, whose offset counts from the image's `body`


class Images:
    """Only vLLM's processor for a model knows which fields that model wants, so it is asked about each image."""

    def __init__(self, vision: Vision, processor: Any) -> None:
        self._vision = vision
        self._processor = processor
        self._lock = threading.Lock()
        self._items: WeakKeyDictionary[PreparedImage, _ImageInputs] = WeakKeyDictionary()

    def prepare(self, images: Sequence[PreparedImage]) -> None:
        """The slow part, for the thread that has just read them."""
        if len(images) > (limit := self._processor.info.allowed_mm_limits["image"]):
            raise UnsupportedError(f"the vllm backend takes {limit} images in a prompt here: see limit_mm_per_prompt")
        with self._lock:
            for image in images:
                if image not in self._items:
                    self._items[image] = self._convert(image)

    def prompt(self, token_ids: list[int], images: Sequence[PreparedImage]) -> dict[str, Any]:
        from vllm.multimodal.inputs import MultiModalKwargsItems

        items, starts = [self._items[image] for image in images], self._vision.starts(token_ids, images)
        places = [replace(item.place, offset=at + item.place.offset) for item, at in zip(items, starts, strict=True)]
        inputs: Any = MultiModalKwargsItems()
        inputs["image"] = [item.inputs for item in items]
        return {
            "type": "multimodal",
            "prompt_token_ids": token_ids,
            "mm_kwargs": inputs,
            "mm_hashes": {"image": [image.digest.hex() for image in images]},
            "mm_placeholders": {"image": places},
        }

    def _convert(self, image: PreparedImage) -> _ImageInputs:
        options = {"do_resize": False} if self._keeps_its_size(image) else {}
        try:
            parsed = self._processor.info.parse_mm_data({"image": [image.pixels]})
            made = self._processor([self._vision.marker_id], mm_items=parsed, hf_processor_mm_kwargs=options)
        except Exception as error:  # each model's processor has errors of its own
            raise InvalidRequestError(f"vLLM cannot use an image: {error}") from error
        [inputs], [place] = made["mm_kwargs"]["image"], made["mm_placeholders"]["image"]
        token_ids, body = tuple(made["prompt_token_ids"]), image.body
        start = token_ids.index(body[0]) if body[0] in token_ids else 0
        pairs = [(inputs[name], ours) for name, ours in image.inputs.items() if name in inputs]
        same_tokens = token_ids[start : start + len(body)] == body and token_ids.count(body[0]) == body.count(body[0])
        if not (same_tokens and pairs and all(_fits(ours, theirs.data) for theirs, ours in pairs)):
            raise UnsupportedError(
                "the vllm backend would prepare this image differently from the engine's processor: "
                "give vLLM the same settings in mm_processor_kwargs"
            )
        for theirs, ours in pairs:
            theirs.data = ours.reshape(theirs.data.shape).to(theirs.data.dtype)
        return _ImageInputs(inputs, replace(place, offset=place.offset - start))

    def _keeps_its_size(self, image: PreparedImage) -> bool:
        """Not past the processor's own limit, by which vLLM has sized its encoder cache."""
        if not self._vision.resizing.token_side:
            return False
        return bool(math.prod(image.pixels.size) <= self._vision.processor.image_processor.size["longest_edge"])


def _fits(ours: Tensor, made: Any) -> bool:
    if not isinstance(made, Tensor) or ours.squeeze().shape != made.squeeze().shape:
        return False
    return bool((ours.squeeze().float() - made.squeeze().float()).abs().mean() < _RESIZING_GAP)
