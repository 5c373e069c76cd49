"""Sends the requests that the native backend cannot run to `model.generate`, on the same weights."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from infer_engines.backends.base import Failure, GenerateJob, Job, Output
from infer_engines.backends.local import LocalBackend
from infer_engines.backends.native.backend import NativeBackend
from infer_engines.backends.native.vision.encoder import UnsupportedImagesError
from infer_engines.errors import UnsupportedError
from infer_engines.logs import Notices
from infer_engines.lora import Adapter, Weight
from infer_engines.models.local import LocalModel
from infer_engines.protocol import EngineStats


class FallbackBackend(LocalBackend):
    """A beam search goes straight to `fallback`. A job with images goes there if `native` fails to encode them.

    `generate` is not batch-invariant, so a `deterministic` engine refuses both.
    """

    def __init__(
        self, model: LocalModel, native: NativeBackend, fallback: LocalBackend, *, deterministic: bool = False
    ) -> None:
        super().__init__(model, native.info, native.max_num_seqs)
        self.name, self.capabilities, self.lacking = native.name, native.capabilities, native.lacking
        self.native = native
        self._fallback = fallback
        self._deterministic = deterministic
        self._with_images: dict[int, Job] = {}  # by job id
        self._notices = Notices()

    @property
    def filled_device(self) -> torch.device | None:
        return self.native.filled_device

    def check(self, job: Job) -> None:
        if _is_beam_search(job) and job.wants_routing:
            raise UnsupportedError("the native backend does not support return_routed_experts in a beam search")
        if _is_beam_search(job) and self._deterministic:
            raise UnsupportedError("the native backend does not support num_beams with deterministic=True")
        (self._fallback if _is_beam_search(job) else self.native).check(job)

    def add(self, job: Job) -> None:
        if _is_beam_search(job):
            self._fall_back(job, "Beam search")
            return
        if job.images:
            self._with_images[job.id] = job
        self.native.add(job)

    def step(self) -> list[Output]:
        outputs = self.native.step()
        for output in [*outputs] if self._with_images else ():
            if isinstance(output, Failure) and isinstance(output.error, UnsupportedImagesError):
                outputs.remove(output)
                what = f"{self.info.name} {output.error}, so a request with images"
                if (job := self._with_images.pop(output.job_id)).wants_routing or self._deterministic:
                    option = "deterministic=True" if self._deterministic else "return_routed_experts"
                    outputs.append(Failure(job.id, UnsupportedError(f"{what} cannot have {option}")))
                else:
                    self._fall_back(job, what)
        return outputs + self._fallback.step()

    def drain(self) -> list[Output]:
        return self.native.drain()

    def cancel(self, job_id: int, index: int | None = None) -> None:
        self._fallback.cancel(job_id, index)
        self.native.cancel(job_id, index)
        if index is None:
            self._with_images.pop(job_id, None)

    def stats(self) -> EngineStats:
        ours, theirs = self.native.stats(), self._fallback.stats()
        return replace(ours, running=ours.running + theirs.running, waiting=ours.waiting + theirs.waiting)

    def flush_cache(self) -> None:
        self.native.flush_cache()

    def refresh(self, adapter: Adapter | None = None) -> None:
        self._fallback.refresh(adapter)
        self.native.refresh(adapter)

    def sleep(self, *, discard: bool) -> None:
        self._fallback.refresh()  # so that it lets go of the weights, which `native` moves for both
        self.native.sleep(discard=discard)

    def wake_up(self) -> None:
        self.native.wake_up()

    def shrink_cache(self) -> None:
        self.native.shrink_cache()

    def close(self) -> None:
        self.native.close()
        self._fallback.close()

    def read_back(self, adapter: Adapter | None) -> Iterator[Weight]:
        return self.native.read_back(adapter)

    def _fall_back(self, job: Job, what: str) -> None:
        self._notices.log(f"{what} runs through model.generate, which is slower.")
        self.native.shrink_cache()  # `generate` makes a KV cache of its own
        self._fallback.add(job)


def _is_beam_search(job: Job) -> bool:
    return isinstance(job, GenerateJob) and job.decoding.num_beams > 1
