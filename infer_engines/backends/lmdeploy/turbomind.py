"""LMDeploy's TurboMind engine, whose native threads run in this process."""

import inspect
import itertools
import math
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from infer_engines.backends.base import Failure, GenerateJob, Job, ModelRequest, Output
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.external.outputs import Resampler, append_token, check_finite
from infer_engines.backends.external.settings import why_modes_differ
from infer_engines.backends.lmdeploy import support
from infer_engines.backends.lmdeploy.driver import Driver, Session
from infer_engines.backends.lmdeploy.support import RELEASES
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.patching import patches
from infer_engines.protocol import Capability
from infer_engines.sampling.sampler import Sample
from infer_engines.sampling.seeds import hashed_seed
from infer_engines.weights.names import abridged
from infer_engines.weights.transfer.grouping import Tensors

_LAYER = re.compile(r"\.layers\.\d+\.")
# Past these, TurboMind cuts a setting short or ends the process.
_MAX_TOP_K = 1024
_MAX_TOP_LOGPROBS = 1023  # its last slot may hold the sampled token instead
_MAX_STOP_IDS = 32
_MAX_TEMPERATURE = 2


def import_engine() -> Any:
    from lmdeploy import turbomind

    if error := getattr(turbomind, "_import_error", None):  # some releases keep it, to fall back to the other engine
        raise error
    return turbomind.TurboMind


def lacking(*, has_experts: bool = False, is_quantised: bool = False) -> dict[Capability, str]:
    if not RELEASES.is_in(support.TURBOMIND_RELOADS):
        hint = (
            f"TurboMind can neither reload nor sleep in lmdeploy {RELEASES.require()}. "
            f'Use engine="pytorch", or TurboMind from lmdeploy{support.TURBOMIND_RELOADS}'
        )
        return dict.fromkeys([Capability.WEIGHT_UPDATE, Capability.SLEEP], hint)
    if is_quantised:
        return dict.fromkeys([Capability.WEIGHT_UPDATE, Capability.SLEEP], "the model is quantised")
    found = {}
    if has_experts and not RELEASES.is_in(support.TURBOMIND_TAKES_DEVICES):
        found[Capability.WEIGHT_UPDATE] = "TurboMind reloads a mixture of experts only from lmdeploy 0.9 to 0.13"
    if has_experts:
        found[Capability.SLEEP] = "TurboMind cannot offload a mixture of experts"
    elif not RELEASES.is_in(support.TURBOMIND_SLEEPS):
        found[Capability.SLEEP] = f"TurboMind sleeps in lmdeploy{support.TURBOMIND_SLEEPS}"
    return found


def lacking_for(checkpoint: Checkpoint, config: Any) -> dict[Capability, str]:
    pytorch_only = [Capability.IMAGES, Capability.LOGIT_BIAS, Capability.SAMPLING_MASK]
    return dict.fromkeys(pytorch_only, 'use engine="pytorch"') | lacking(
        has_experts=any(".experts." in name for name in checkpoint.layout.specs),
        is_quantised=checkpoint.is_quantised or config.model_format not in (None, "hf"),
    )


class TurbomindDriver(Driver):
    def __init__(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> None:
        self.device = torch.device("cuda", indices[0])
        self.lacking = lacking_for(checkpoint, config)
        self._scoring = {"max_new_tokens": 1, "output_logits": "all"}
        self._specs = checkpoint.layout.specs
        self._has_update_params = RELEASES.is_in(support.TURBOMIND_TAKES_DEVICES)
        self._is_cumulative = not RELEASES.is_in(support.TURBOMIND_YIELDS_DELTAS)  # each output repeats the last
        self._resampler = Resampler(checkpoint.info)
        self._asleep: set[str] = set()
        self._has_discarded = False  # it discarded its weights, and no update has been completed since
        self._wakes_after_update = False
        self._engine = self._start(checkpoint, request, config, indices)
        self.max_num_seqs = self._engine.engine_config.max_batch_size
        self.max_model_len = checkpoint.info.max_model_len

    def check(self, job: GenerateJob) -> None:
        decoding = job.decoding
        refused = {
            "presence_penalty": decoding.presence_penalty,
            "frequency_penalty": decoding.frequency_penalty,
            f"a temperature above {_MAX_TEMPERATURE}": decoding.temperature > _MAX_TEMPERATURE,
            f"top_k above {_MAX_TOP_K}": decoding.top_k > _MAX_TOP_K,
            f"top_logprobs above {_MAX_TOP_LOGPROBS}": decoding.top_logprobs > _MAX_TOP_LOGPROBS,
            f"more than {_MAX_STOP_IDS} stop_token_ids": len(decoding.stop_token_ids) > _MAX_STOP_IDS,
            **{f"the checkpoint's {name}": True for name in decoding.extras},
        }
        if decoding.logprobs_mode:
            refused["logprobs at temperature 0, where it reports 0 for every token (score gives them)"] = (
                decoding.greedy
            )
            if setting := why_modes_differ(job, "sampled"):
                refused[
                    f"logprobs_mode={decoding.logprobs_mode!r} with {setting}, as it reports the 'sampled' kind"
                ] = True
        for option, is_asked in refused.items():
            if is_asked:
                raise UnsupportedError(f"on TurboMind the lmdeploy backend does not support {option}")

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
        """Its sampler is part of its native loop and can ban only 32 ids, so an unsampleable one is sampled again."""
        for request in itertools.cycle([self._stream, self._resample]):
            if not await request(session, sample):
                break
            if _has_ended(sample):
                return True
        return False

    def group_of(self, name: str) -> str:
        """Its converter takes a whole decoder layer at a time, and the rest together."""
        layer = _LAYER.search(name)
        return layer[0] if layer else ""

    async def begin_update(self) -> None:
        self._engine.abandon_update()
        if self._asleep and not self._has_discarded:  # offloaded weights are packed, and cannot be written
            await self.sleep(discard=True)
        self._wake({"weights"})

    def write(self, tensors: Tensors, *, is_last: bool) -> None:
        if not self._has_update_params:
            self._engine.load_weights(tensors, finished=is_last)
            return
        super().write(tensors, is_last=is_last)
        if is_last:
            self._has_discarded = False
            if self._wakes_after_update:
                self.wake_up()

    async def sleep(self, *, discard: bool) -> None:
        self._wakes_after_update = False
        has_no_engine = not self._engine._engine_created  # after an update that failed  # noqa: SLF001
        if has_no_engine or self._has_discarded or ("weights" in self._asleep and not discard):
            return
        self.wake_up()  # the native sleep assumes a running engine
        if inspect.isawaitable(asleep := self._engine.sleep(2 if discard else 1)):
            await asleep
        self._asleep, self._has_discarded = {"weights", "kv_cache"}, discard

    def wake_up(self) -> None:
        self._wakes_after_update = self._has_discarded  # its engine must be built on weights that are packed
        if not self._has_discarded:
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
            engine.built_from["model_path"] = checkpoint.save_without_weights()
        return engine

    async def _stream(self, session: Session, sample: Sample) -> bool:
        """Up to the sample's end, or to a token that we cannot take."""
        job, start = sample.job, sample.generated

        def read(output: Any) -> bool:
            for place in range(sample.generated - start if self._is_cumulative else 0, len(output.token_ids)):
                token_id = output.token_ids[place]
                if self._resampler.rejects(token_id):
                    return True
                logprobs = output.logprobs[place] if job.decoding.logprobs_mode else {}
                logprob = logprobs.get(token_id, math.nan)
                if job.decoding.logprobs_mode:
                    check_finite(sample, logprob)
                session.emit(token := append_token(sample, token_id, logprob, logprobs.items()))
                if token.finish_reason:
                    return True
            return False

        return await session.request(sample.token_ids.copy(), _to_settings(sample), read)

    async def _resample(self, session: Session, sample: Sample) -> bool:
        def read(output: Any) -> bool:
            if not output.token_ids:
                return False
            token = self._resampler.advance(sample, output.logits[:1])
            if isinstance(token, Failure):
                raise token.error
            session.emit(token)
            return True

        settings = {"max_new_tokens": 1, "output_logits": "generation"}
        return await session.request(sample.token_ids.copy(), settings, read)


def _to_settings(sample: Sample) -> dict[str, Any]:
    """The fields of LMDeploy's `GenerationConfig` for the rest of this sample."""
    job, decoding = sample.job, sample.job.decoding
    # TurboMind counts its noise from the start of a request, so one that resumes a sample needs a seed of its own.
    key = f"{job.seed},{sample.index},{sample.generated}"
    return {
        "max_new_tokens": job.max_tokens - sample.generated,
        "min_new_tokens": max(job.min_tokens - sample.generated, 0),
        "temperature": decoding.temperature or 1.0,
        "top_k": 1 if decoding.greedy else decoding.top_k,
        "top_p": decoding.top_p,
        "min_p": decoding.min_p,
        "repetition_penalty": decoding.repetition_penalty,
        "stop_token_ids": list(decoding.stop_token_ids),
        "random_seed": hashed_seed(key),
        "logprobs": max(decoding.top_logprobs, 1) if decoding.logprobs_mode else None,
    }


def _has_ended(sample: Sample) -> bool:
    has_stopped = sample.generated > 0 and sample.token_ids[-1] in sample.job.decoding.stop_token_ids
    return has_stopped or sample.generated >= sample.job.max_tokens
