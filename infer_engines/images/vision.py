"""A model's processor, asked about one image at a time so that each answer can be kept and shared."""

import copy
import hashlib
import math
import reprlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from infer_engines.errors import ContextFullError, InvalidRequestError, UnsupportedError
from infer_engines.images.cache import SharedCache
from infer_engines.images.decoding import MAX_PIXELS, read_image
from infer_engines.images.references import TAG, check_count
from infer_engines.images.resizing import Resizing
from infer_engines.images.sources import check_wanted, file_bytes, locate

CACHE_BYTES = 2**29
MAX_REQUEST_PIXELS = 4 * MAX_PIXELS
Rows = Sequence[Sequence[Tensor]]  # for each prompt, a tensor for each of its images
Stacker = Callable[[Rows], Tensor]


@dataclass(frozen=True, eq=False, repr=False)
class PreparedImage:
    digest: bytes  # of the original's pixels, whatever file they came from
    original: Image.Image
    pixels: Image.Image  # as the processor got them: the original, unless there is a `Resizing`
    text: str  # what the processor puts in the place of the image's marker
    token_ids: tuple[int, ...]  # of `text`
    body: tuple[int, ...]  # those from the first placeholder to the last, which the text around cannot change
    inputs: dict[str, Tensor] = field(default_factory=dict)  # such as `pixel_values`
    token_inputs: dict[str, Tensor] = field(default_factory=dict)  # [len(body)] each, and 0 for any other token
    file: bytes | None = None  # that it was read from, which is far smaller to send than `original`

    @property
    def nbytes(self) -> int:
        tensors = sum(tensor.nbytes for tensor in self.inputs.values())
        images = [self.original] if self.pixels is self.original else [self.original, self.pixels]
        return sum(4 * image.width * image.height for image in images) + tensors + len(self.file or b"")


class Vision:
    """Raises `UnsupportedError` for a processor whose batches are not simply made of its single images."""

    def __init__(self, processor: Any, placeholder_id: int) -> None:
        self.processor = copy.deepcopy(processor)  # a fast tokenizer has state, and a trainer's threads may be using it
        self.placeholder_id = placeholder_id  # the id at which the model puts one of an image's features
        self.marker = str(getattr(processor, "image_token", None) or processor.tokenizer.decode([placeholder_id]))
        self.marker_id: int = processor.tokenizer.convert_tokens_to_ids(self.marker)
        self.resizing = Resizing.of(processor)
        self._cache: SharedCache[PreparedImage] = SharedCache(CACHE_BYTES)
        self._stackers = self._learn_to_stack()

    def prepare(self, references: Sequence[Any], max_tokens: float = math.inf) -> tuple[PreparedImage, ...]:
        """Stops as soon as they are too much, since a few kilobytes of PNG can be gigabytes of pixels."""
        images: list[PreparedImage] = []
        for number, reference in enumerate(references, 1):
            check_wanted()
            images.append(self.prepare_one(reference, f"image {number} of {len(references)}"))
            if sum(image.original.width * image.original.height for image in set(images)) > MAX_REQUEST_PIXELS:
                raise InvalidRequestError(
                    f"the images have more than the limit of {MAX_REQUEST_PIXELS:,} pixels in all"
                )
            if (tokens := sum(len(image.token_ids) for image in images)) > max_tokens:
                context = f"the context (max_model_len) is {max_tokens}"
                raise ContextFullError(f"the prompt has over {tokens} tokens with its images, and {context}")
        return tuple(images)

    def prepare_one(self, reference: Any, name: str = "an image") -> PreparedImage:
        if isinstance(reference, PreparedImage):
            return reference
        try:
            file = None if isinstance(locate(reference)[1], Image.Image) else file_bytes(reference)
            pixels = read_image(reference if file is None else file)
            digest = hashlib.blake2b(b"%d %d " % pixels.size + pixels.tobytes(), digest_size=16).digest()
            return self._cache.get(digest, lambda: replace(self._process(digest, pixels), file=file))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"cannot use {name}{_whereabouts(reference)}: {error}") from error.__cause__

    def forget(self) -> None:
        self._cache.clear()

    def with_markers(self, raw_text: str) -> str:
        """Raw text may have the model's own marker, or else the tag that every model takes."""
        if self.marker in raw_text or TAG not in raw_text:
            return raw_text
        parts = [{"type": "text", "text": "\0"}, {"type": "image"}, {"type": "text", "text": "\0"}]
        try:  # for the tokens that the template puts around a marker
            framed = self.processor.apply_chat_template([{"role": "user", "content": parts}]).split("\0")[1]
        except Exception:  # a template can raise anything
            framed = ""
        return raw_text.replace(TAG, framed if self.marker in framed else self.marker)

    def expand_text(self, text: str, images: Sequence[PreparedImage]) -> str:
        first, *rest = text.split(self.marker)
        check_count(len(rest), len(images), self.marker)
        return first + "".join(image.text + piece for image, piece in zip(images, rest, strict=True))

    def expand_ids(self, token_ids: tuple[int, ...], images: Sequence[PreparedImage]) -> tuple[int, ...]:
        """Ids with one marker for each image are expanded, and others must have been already."""
        if self._find(token_ids, images) is not None or token_ids.count(self.marker_id) != len(images):
            return token_ids
        blocks = (image.token_ids for image in images)
        return tuple(new for old in token_ids for new in (next(blocks) if old == self.marker_id else (old,)))

    def starts(self, token_ids: Sequence[int], images: Sequence[PreparedImage]) -> list[int]:
        """Where each image's `body` lies."""
        if (starts := self._find(tuple(token_ids), images)) is None:
            needed = sum(image.body.count(self.placeholder_id) for image in images)
            raise InvalidRequestError(
                f"the prompt's image tokens are not those of its {len(images)} images: it has "
                f"{token_ids.count(self.placeholder_id)} of id {self.placeholder_id}, and they make {needed}"
            )
        return starts

    def model_inputs(self, input_ids: Tensor, rows: Sequence[Sequence[PreparedImage]]) -> dict[str, Tensor]:
        """What the processor would give for this padded batch, besides the ids and the attention mask."""
        if not any(rows):
            return {}
        inputs = {name: stack(_column(rows, name)) for name, stack in self._stackers.items()}
        for row, (token_ids, images) in enumerate(zip(input_ids.tolist(), rows, strict=True)):
            for start, image in zip(self.starts(token_ids, images), images, strict=True):
                for name, values in image.token_inputs.items():
                    if name not in inputs:
                        inputs[name] = values.new_zeros(input_ids.shape)
                    inputs[name][row, start : start + len(values)] = values
        return inputs

    def extents(self, images: Sequence[PreparedImage]) -> dict[str, int]:
        """How much of the first axis these images take, in the `model_inputs` that have no entry for each prompt."""
        by_image = [name for name, stack in self._stackers.items() if stack is _stack_by_image]
        return {name: sum(len(image.inputs[name]) for image in images) for name in by_image}

    def _find(self, token_ids: tuple[int, ...], images: Sequence[PreparedImage]) -> list[int] | None:
        starts, end = [], 0
        for image in images:
            if self.placeholder_id not in token_ids[end:]:
                return None
            starts.append(start := token_ids.index(self.placeholder_id, end))
            end = start + len(image.body)
            if token_ids[start:end] != image.body:
                return None
        return None if self.placeholder_id in token_ids[end:] else starts

    def _process(self, digest: bytes, original: Image.Image) -> PreparedImage:
        pixels = self.resizing(original)
        try:
            inputs = self._call([self.marker], [[pixels]])
        except Exception as error:  # each processor has errors of its own
            raise InvalidRequestError(f"the model's processor refused it: {error}") from error
        input_ids = inputs.pop("input_ids")
        token_ids = tuple(input_ids[0].tolist())
        if not (places := [at for at, token_id in enumerate(token_ids) if token_id == self.placeholder_id]):
            raise InvalidRequestError("the model's processor makes no tokens of it")
        body = slice(places[0], places[-1] + 1)
        by_token = [name for name in inputs if is_by_token(name)]
        token_inputs = {name: inputs.pop(name)[0, body] for name in by_token}
        decode = self.processor.tokenizer.decode
        text = "".join(decode([token_id], clean_up_tokenization_spaces=False) for token_id in token_ids)
        return PreparedImage(digest, original, pixels, text, token_ids, token_ids[body], inputs, token_inputs)

    def _call(self, texts: list[str], rows: list[list[Image.Image]]) -> dict[str, Tensor]:
        options = {"do_resize": False} if self.resizing.token_side else {}
        with torch.device("cpu"):
            made = self.processor(text=texts, images=rows, add_special_tokens=False, return_tensors="pt", **options)
        return {name: value for name, value in made.items() if name != "attention_mask"}

    def _learn_to_stack(self) -> dict[str, Stacker]:
        """By a trial, which also shows that single images add up to what the processor makes of a whole batch."""
        # Narrow, since a processor that cuts an image into tiles then makes few.
        wide = Image.linear_gradient("L").resize((448, 56)).convert("RGB")
        tall = Image.radial_gradient("L").resize((84, 280)).convert("RGB")
        first, second = self._process(b"", wide), self._process(b"", tall)
        text = f"one\n{self.marker}two{self.marker}\nthree"
        texts, rows = [text, text], [[first, second], [second, first]]  # of one length, so that none needs padding
        theirs = self._call(texts, [[image.pixels for image in row] for row in rows])
        input_ids = theirs.pop("input_ids")
        encoded = [
            self.processor.tokenizer.encode(self.expand_text(text, row), add_special_tokens=False) for row in rows
        ]
        if encoded != input_ids.tolist():
            raise UnsupportedError("its processor changes the text around an image")
        self._stackers = {name: _stacker_for(_column(rows, name), theirs[name]) for name in first.inputs}
        ours = self.model_inputs(input_ids, rows)
        if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in ours):
            raise UnsupportedError("its processor prepares an image differently beside another")
        return self._stackers


def is_by_token(name: str) -> bool:
    """Whether this output of a processor has the shape of `input_ids`."""
    return name.endswith("token_type_ids")


def _column(rows: Sequence[Sequence[PreparedImage]], name: str) -> list[list[Tensor]]:
    return [[image.inputs[name] for image in row] for row in rows]


def _whereabouts(reference: Any) -> str:
    try:
        origin, place = locate(reference)
    except InvalidRequestError:
        return ""
    shorten = reprlib.Repr()
    shorten.maxstring = 200
    return "" if origin == "inline" else f" ({shorten.repr(str(place))})"


def _stack_by_image(rows: Rows) -> Tensor:
    """[images or their patches, ...], as for LLaVA and Qwen2-VL."""
    return _joined([tensor for row in rows for tensor in row])


def _stack_by_prompt(rows: Rows) -> Tensor:
    """[prompts, tiles, ...], as for SmolVLM. The model passes over tiles of zeros."""
    nothing = next(tensor for row in rows for tensor in row)[0, :0]
    return _joined([_joined([nothing, *(tensor[0] for tensor in row)])[None] for row in rows])


def _stacker_for(rows: Rows, stacked: Tensor) -> Stacker:
    """Of the two ways in which processors stack single images, the one that gives the shape of `stacked`, if any."""
    return _stack_by_image if len(stacked) == sum(len(tensor) for row in rows for tensor in row) else _stack_by_prompt


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """Along the first axis, with the others padded with zeros to the largest."""
    sizes = [max(sizes) for sizes in zip(*(tensor.shape[1:] for tensor in tensors), strict=True)]
    joined = tensors[0].new_zeros(sum(map(len, tensors)), *sizes)
    for tensor, place in zip(tensors, torch.split(joined, [len(tensor) for tensor in tensors]), strict=True):
        place[tuple(map(slice, tensor.shape))] = tensor
    return joined
