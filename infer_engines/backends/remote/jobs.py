"""Puts jobs into requests that the server will take: one adapter each, each image once, and within its size limit."""

import base64
import hashlib
import io
import json
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch

from infer_engines.backends.base import GenerateJob, Job
from infer_engines.backends.remote.adapters import reference_to
from infer_engines.backends.remote.messages import ImageFile, JobSpec, NumberedJob, Scoring, Submit
from infer_engines.images.vision import PreparedImage
from infer_engines.requests import RequestConfig

# Every other field of a job and of its `Decoding` travels, and one that the request has no place for is an error.
_SENT_APART = {"id", "token_ids", "images", "adapter", "constraint", "thought", "written", "decoding"}
_LEFT_TO_THE_SERVER = {"max_length", "min_length", "pad_token_id", "extras"}  # it has the same checkpoint

_ID_BYTES = 8
_BIAS_BYTES = 32
_SETTINGS_BYTES = 1024
_USUAL_BYTES = 4 << 20  # so that the first jobs start while the others' images are still being encoded

_input_digests: WeakKeyDictionary[PreparedImage, str] = WeakKeyDictionary()


class Batcher:
    def __init__(self, max_bytes: int, *, seeded: bool) -> None:
        self._max_bytes = min(max_bytes // 2, _USUAL_BYTES)  # half, since sizes here are estimates
        self._seeded = seeded
        self._last_images: WeakKeyDictionary[PreparedImage, str] = WeakKeyDictionary()  # a full server refuses a batch

    def first_of(self, candidates: Sequence[Job], session: str) -> tuple[list[Job], Submit]:
        """At least one job. If that is too large by itself, the server says so."""
        jobs: list[Job] = []
        images: dict[str, str] = {}
        known, self._last_images = self._last_images, WeakKeyDictionary()
        size, adapter = 0, reference_to(candidates[0].adapter)
        for job in candidates:
            if reference_to(job.adapter) != adapter:
                continue
            fresh = {}
            for image in job.images:
                if image not in self._last_images:
                    self._last_images[image] = fresh[image.digest.hex()] = known.get(image) or _in_base64(image)
            size += _SETTINGS_BYTES + _ID_BYTES * len(job.token_ids) + sum(map(len, fresh.values()))
            if isinstance(job, GenerateJob):
                size += _BIAS_BYTES * len(job.decoding.logit_bias)
                size += len(json.dumps(getattr(job.decoding, kind))) if (kind := job.decoding.constrained_by) else 0
            if jobs and size > self._max_bytes:
                break
            jobs.append(job)
            images |= fresh
        numbered = [NumberedJob(id=job.id, spec=self._spec_of(job)) for job in jobs]
        files = [ImageFile(digest=digest, base64=text) for digest, text in images.items()]
        return jobs, Submit(session=session, jobs=numbered, images=files, adapter=adapter)

    def settings_of(self, job: Job) -> RequestConfig | Scoring:
        own = {name: value for name, value in vars(job).items() if name not in _SENT_APART}
        if not isinstance(job, GenerateJob):
            return Scoring.parse(own)
        settings = {name: value for name, value in vars(job.decoding).items() if name not in _LEFT_TO_THE_SERVER} | own
        settings["seed"] = job.seed if self._seeded else None
        return RequestConfig(
            **settings,
            ignore_eos=True,  # `stop_token_ids` has those that count
            logprobs=job.decoding.logprobs_mode is not None,
            _checkpoint_filters=bool(job.decoding.extras),
            _written=job.written,
        )

    def _spec_of(self, job: Job) -> JobSpec:
        settings = self.settings_of(job)
        return JobSpec(
            token_ids=[*job.token_ids],
            images=[image.digest.hex() for image in job.images],
            image_inputs=[*map(input_digest, job.images)],
            config=settings if isinstance(settings, RequestConfig) else None,
            score=settings if isinstance(settings, Scoring) else None,
        )


def input_digest(image: PreparedImage) -> str:
    """Of all that the processor has made of it. Both sides process an image, and must come to the same."""
    if image not in _input_digests:
        digest = hashlib.sha256(repr(image.token_ids).encode())
        for name, tensor in sorted((image.inputs | image.token_inputs).items()):
            digest.update(f"{name} {tensor.dtype} {[*tensor.shape]}".encode())
            digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
        _input_digests[image] = digest.hexdigest()
    return _input_digests[image]


def _in_base64(image: PreparedImage) -> str:
    """Its own file or a PNG, so that the server sees the very pixels that we do."""
    data = image.file
    if data is None or len(data) > image.original.width * image.original.height:  # hardly compressed, or an animation
        image.original.save(png := io.BytesIO(), "PNG", compress_level=1)
        data = min(filter(None, [data, png.getvalue()]), key=len)
    return base64.b64encode(data).decode()
