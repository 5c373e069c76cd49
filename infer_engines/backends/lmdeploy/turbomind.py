"""LMDeploy's TurboMind engine, whose native threads run in this process."""

import inspect
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from infer_engines.backends.base import GenerateJob, Job, ModelRequest, Output
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.lmdeploy import releases, turbomind_sampling
from infer_engines.backends.lmdeploy.driver import Driver
from infer_engines.backends.lmdeploy.releases import RELEASES
from infer_engines.backends.lmdeploy.session import Session
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.patching import patches
from infer_engines.protocol import Capability
from infer_engines.sampling.sampler import Sample
from infer_engines.weights.faults import abridged
from infer_engines.weights.transfer.grouping import Tensors

_LAYER = re.compile(r"\.layers\.\d+\.")


def import_engine() -> Any:
    from lmdeploy import turbomind

    if error := getattr(turbomind, "_import_error", None):  # some releases keep it, to fall back to the other engine
        raise error
    return turbomind.TurboMind


def lacking(*, has_experts: bool = False, is_quantised: bool = False) -> dict[Capability, str]:
    if not RELEASES.is_in(releases.TURBOMIND_RELOADS):
        hint = (
            f"TurboMind can neither reload nor sleep in lmdeploy {RELEASES.require()}. "
            f'Use engine="pytorch", or TurboMind from lmdeploy{releases.TURBOMIND_RELOADS}'
        )
        return dict.fromkeys([Capability.WEIGHT_UPDATE, Capability.SLEEP], hint)
    if is_quantised:
        return dict.fromkeys([Capability.WEIGHT_UPDATE, Capability.SLEEP], "the model is quantised")
    found = {}
    if has_experts and not RELEASES.is_in(releases.TURBOMIND_TAKES_DEVICES):
        found[Capability.WEIGHT_UPDATE] = "TurboMind reloads a mixture of experts only from lmdeploy 0.9 to 0.13"
    if has_experts:
        found[Capability.SLEEP] = "TurboMind cannot offload a mixture of experts"
    elif not RELEASES.is_in(releases.TURBOMIND_SLEEPS):
        found[Capability.SLEEP] = f"TurboMind sleeps in lmdeploy{releases.TURBOMIND_SLEEPS}"
    return found


def lacking_for(checkpoint: Checkpoint, config: Any) -> dict[Capability, str]:
    return {Capability.IMAGES: 'use engine="pytorch"'} | lacking(
        has_experts=any(".experts." in name for name in checkpoint.layout.specs),
        is_quantised=checkpoint.is_quantised or config.model_format not in (None, "hf"),
    )


class TurbomindDriver(Driver):
    def __init__(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> None:
        self.device = torch.device("cuda", indices[0])
        self.lacking = lacking_for(checkpoint, config)
        self._scoring = {"max_new_tokens": 1, "output_logits": "all"}
        self._specs = checkpoint.layout.specs
        self._has_update_params = RELEASES.is_in(releases.TURBOMIND_TAKES_DEVICES)
        is_cumulative = not RELEASES.is_in(releases.TURBOMIND_YIELDS_DELTAS)
        self._sampling = turbomind_sampling.Sampling(checkpoint.info, is_cumulative=is_cumulative)
        self._asleep: set[str] = set()
        self._is_blank = False  # it discarded its weights, and no update has been completed since
        self._wakes_after_update = False
        self._engine = self._start(checkpoint, request, config, indices)
        self.max_num_seqs = self._engine.engine_config.max_batch_size
        self.max_model_len = checkpoint.info.max_model_len

    def check(self, job: GenerateJob) -> None:
        turbomind_sampling.check(job)

    def check_update(self, names: Collection[str]) -> None:
        sent = {self._specs[name].owner for name in names}
        if missing := sorted({spec.owner for spec in self._specs.values()} - sent):
            raise WeightSyncError(
                f"on TurboMind the lmdeploy backend reloads the whole model, so partial=True cannot leave out "
                f"{abridged(missing)}"
            )

    def session(self, job: Job, emit: Callable[[Output], None]) -> Session:
        return Session(self._engine, emit)

    async def generate(self, session: Session, sample: Sample) -> bool:
        return await self._sampling.generate(session, sample)

    def group_of(self, name: str) -> str:
        """Its converter takes a whole decoder layer at a time, and the rest together."""
        layer = _LAYER.search(name)
        return layer[0] if layer else ""

    async def begin_update(self) -> None:
        self._engine.abandon_update()
        if self._asleep and not self._is_blank:  # offloaded weights are packed, and cannot be written
            await self.sleep(discard=True)
        self._wake({"weights"})

    def write(self, tensors: Tensors, *, is_last: bool) -> None:
        if not self._has_update_params:
            self._engine.load_weights(tensors, finished=is_last)
            return
        super().write(tensors, is_last=is_last)
        if is_last:
            self._is_blank = False
            if self._wakes_after_update:
                self.wake_up()

    async def sleep(self, *, discard: bool) -> None:
        self._wakes_after_update = False
        has_no_engine = not self._engine._engine_created  # after an update that failed
        if has_no_engine or self._is_blank or ("weights" in self._asleep and not discard):
            return
        self.wake_up()  # the native sleep assumes a running engine
        if inspect.isawaitable(asleep := self._engine.sleep(2 if discard else 1)):
            await asleep
        self._asleep, self._is_blank = {"weights", "kv_cache"}, discard

    def wake_up(self) -> None:
        self._wakes_after_update = self._is_blank  # its engine must be built on weights that are packed
        if not self._is_blank:
            self._wake({"weights", "kv_cache"})

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        engine.close()
        if executor := getattr(engine, "health_executor", None):
            executor.shutdown()

    def _start(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> Any:
        # A release drops the arguments that it does not know. The older ones only store the tokenizer.
        arguments: dict[str, Any] = {"tokenizer": None, "trust_remote_code": request.trust_remote_code}
        if self._has_update_params:
            config.devices, config.empty_init = indices, not checkpoint.has_weights
        else:
            arguments |= {"devices": indices, "reloadable": Capability.WEIGHT_UPDATE not in self.lacking}
            if not checkpoint.has_weights:
                save_file({}, Path(checkpoint.place, "model.safetensors"))
        try:
            engine = import_engine().from_pretrained(checkpoint.place, engine_config=config, **arguments)
        except patches.turbomind_devices.DevicesError as error:
            raise UnsupportedError(f"the lmdeploy backend cannot use these devices: {error}") from error
        if self._has_update_params and Capability.WEIGHT_UPDATE not in self.lacking:
            # Each update builds the native model anew, and by then a trainer may have removed its old checkpoint.
            engine._built_from["model_path"] = checkpoint.save_without_weights()
        return engine
