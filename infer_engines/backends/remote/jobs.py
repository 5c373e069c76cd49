"""Puts jobs into messages that the host will take: one adapter each, each image once, and within its limit on size."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from infer_engines.backends.base import Job
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.adapters import reference_to
from infer_engines.backends.remote.transport import Message
from infer_engines.images.vision import PreparedImage

_ID_BYTES = 8
_SETTINGS_BYTES = 1024
_USUAL_BYTES = 4 << 20  # so that the first jobs start while the others' images are still being encoded


class Batcher:
    def __init__(self, max_bytes: int, *, seeded: bool) -> None:
        self._max_bytes = min(max_bytes // 2, _USUAL_BYTES)  # half, since sizes here are estimates
        self._seeded = seeded
        self._last_images: WeakKeyDictionary[PreparedImage, str] = WeakKeyDictionary()  # a full host refuses a batch

    def first_of(self, candidates: Sequence[Job]) -> tuple[list[Job], Message]:
        """At least one job. If that is too large by itself, the host says so."""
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
                    text = known.get(image) or messages.image_text(image)
                    self._last_images[image] = fresh[image.digest.hex()] = text
            size += _SETTINGS_BYTES + _ID_BYTES * len(job.token_ids) + sum(map(len, fresh.values()))
            if jobs and size > self._max_bytes:
                break
            jobs.append(job)
            images |= fresh
        return jobs, {"jobs": [messages.job_message(job, seeded=self._seeded) for job in jobs], "images": images}
