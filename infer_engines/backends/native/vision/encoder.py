"""Runs the vision encoder, once for each image and a slice of time at each step.

No architecture is named. The whole model is called on one image, and stopped as it calls its decoder, whose arguments
are what we want.
"""

import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from infer_engines import cpu
from infer_engines.backends.base import GenerateJob, Job, ModelInfo, Output
from infer_engines.backends.local import image_inputs
from infer_engines.backends.native.vision.image_embeddings import ImageEmbeddings, PromptImages
from infer_engines.backends.stepper import Emit, Stepper
from infer_engines.errors import UnsupportedError
from infer_engines.images.cache import SharedCache
from infer_engines.images.vision import PreparedImage
from infer_engines.models.local import LocalModel
from infer_engines.models.views import Views

CACHE_BYTES = 2**28
SLICE_SECONDS = 0.1  # then the running requests get a step, and an abort is heard

_between_layers: ContextVar[Callable[[], None]] = ContextVar("between_layers")


class UnsupportedImagesError(UnsupportedError):
    """Says why paged attention cannot take this model's images, as the end of a sentence about the model."""


class _DecoderCalled(BaseException):
    """Carries the keyword arguments."""


class ImageEncoder:
    def __init__(self, model: LocalModel, info: ModelInfo, use_kernels_: Callable[[Any], Any]) -> None:
        self._device = model.device
        self._info = info
        self.views = Views(model, lambda view: _add_hooks_(use_kernels_(view)))
        self._cache: SharedCache[ImageEmbeddings] = SharedCache(CACHE_BYTES)
        self._jobs: dict[int, Job] = {}
        self._encoded: list[ImageEmbeddings] = []  # of the first job's images
        self._stepper: Stepper | None = None
        self._unsupported: str | None = None

    @property
    def waiting(self) -> int:
        return sum(job.decoding.n if isinstance(job, GenerateJob) else 1 for job in self._jobs.values())

    def add(self, job: Job) -> None:
        self._jobs[job.id] = job

    def cancel(self, job_id: int) -> None:
        if job_id == next(iter(self._jobs), None):
            self._interrupt()
        self._jobs.pop(job_id, None)

    def flush(self) -> None:
        self._interrupt()
        self._cache.clear()

    def step(self, is_wanted: Callable[[], bool]) -> Iterator[tuple[Job, PromptImages | Exception]]:
        """The jobs that it is done with, in the order they came."""
        deadline = time.monotonic() + SLICE_SECONDS
        while self._jobs and time.monotonic() < deadline and is_wanted():
            job = next(iter(self._jobs.values()))
            result: PromptImages | Exception | None
            try:
                result = self._advance(job)
            except Exception as error:
                result = error
                self._unsupported = str(error) if isinstance(error, UnsupportedImagesError) else None
            if result is not None:
                self.cancel(job.id)
                yield job, result

    def _advance(self, job: Job) -> PromptImages | None:
        if self._unsupported:
            raise UnsupportedImagesError(self._unsupported)
        for image in job.images[len(self._encoded) :]:
            key = image.digest, job.adapter.id if job.adapter else 0
            if (embeddings := self._cache.find(key)) is None:
                work = partial(self._encode, self.views.get(job.adapter), image, key)
                self._stepper = self._stepper or Stepper(work, self._device)
                self._stepper.step()
                if self._stepper.finished:
                    self._stepper.close()
                    self._stepper = None
                return None
            self._encoded.append(embeddings)
        assert self._info.vision is not None
        return PromptImages(self._info.vision.starts(job.token_ids, job.images), self._encoded)

    def _interrupt(self) -> None:
        if self._stepper is not None:
            self._stepper.close()
        self._stepper, self._encoded = None, []

    def _encode(self, view: Any, image: PreparedImage, key: tuple[bytes, int], emit: Emit) -> list[Output]:
        resumed = time.monotonic()

        def yield_if_due() -> None:
            nonlocal resumed
            if time.monotonic() > resumed + SLICE_SECONDS:
                cpu.release_workers()
                emit([])
                resumed = time.monotonic()

        _between_layers.set(yield_if_due)
        self._encoded.append(embeddings := _embed(view, self._info, image))
        self._cache.put(key, embeddings)
        return []


def _add_hooks_(view: Any) -> None:
    def stop(decoder: nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        raise _DecoderCalled(options | {f"argument {index}": value for index, value in enumerate(arguments)})

    if (decoder := view.get_decoder()) is not view:
        decoder.register_forward_pre_hook(stop, with_kwargs=True)
    for stack in view.modules():
        for layer in stack if isinstance(stack, nn.ModuleList) else ():
            layer.register_forward_pre_hook(lambda layer, arguments: _between_layers.get()())


def _embed(view: Any, info: ModelInfo, image: PreparedImage) -> ImageEmbeddings:
    input_ids = torch.tensor([[0, *image.body, 0]], device=view.device)  # between two tokens of text
    try:
        view(input_ids=input_ids, **image_inputs(view, info, input_ids, [[image]]), use_cache=False)
    except _DecoderCalled as called:
        options: dict[str, Any] = called.args[0]
    else:
        raise UnsupportedImagesError("has no decoder of its own")
    options.pop("cache_position", None)
    embeddings, positions = options.pop("inputs_embeds", None), options.pop("position_ids", None)
    # Such as a mask that lets an image's tokens see each other, or features for later layers.
    if others := [name for name, value in options.items() if isinstance(value, Tensor | list | dict)]:
        raise UnsupportedImagesError(f"passes {', '.join(others)} to its decoder")
    if embeddings is None or not torch.equal(embeddings[0, 0], view.get_input_embeddings()(input_ids)[0, 0]):
        raise UnsupportedImagesError("changes the embeddings of text beside an image")
    in_order = torch.arange(input_ids.shape[1], device="cpu")[None]
    positions = in_order if positions is None else positions.flatten(0, -2).long().cpu()  # [axes, tokens]
    if positions[:, 0].any() or (positions[:, -1] != positions[0, -1]).any():
        raise UnsupportedImagesError("gives text other positions beside an image")
    return ImageEmbeddings(embeddings[0, 1:-1].clone(), positions[:, 1:] - 1)
