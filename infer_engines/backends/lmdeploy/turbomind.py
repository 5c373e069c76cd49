"""LMDeploy's TurboMind engine, whose native threads run in this process."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

from infer_engines.backends.base import Failure, GenerateJob, Job, ModelRequest, Output
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.external.outputs import Resampler, append_token, check_finite
from infer_engines.backends.external.settings import why_modes_differ
from infer_engines.backends.lmdeploy import support
from infer_engines.backends.lmdeploy.driver import Driver, Session
from infer_engines.backends.lmdeploy.support import RELEASES
from infer_engines.errors import UnsupportedError
from infer_engines.protocol import Capability
from infer_engines.sampling.sampler import Sample
from infer_engines.sampling.seeds import hashed_seed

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
    if is_quantised:
        return dict.fromkeys([Capability.WEIGHT_UPDATE, Capability.SLEEP], "the model is quantised")
    found = {}
    if has_experts and not RELEASES.is_in(support.TURBOMIND_TAKES_DEVICES):
        found[Capability.WEIGHT_UPDATE] = "TurboMind reloads a mixture of experts only from lmdeploy 0.9"
    if has_experts and not RELEASES.is_in(support.TURBOMIND_STAGES):
        found[Capability.SLEEP] = f"TurboMind offloads a mixture of experts only in lmdeploy{support.TURBOMIND_STAGES}"
    elif not RELEASES.is_in(support.TURBOMIND_SLEEPS):
        found[Capability.SLEEP] = f"TurboMind sleeps in lmdeploy{support.TURBOMIND_SLEEPS}"
    return found


def lacking_for(checkpoint: Checkpoint, config: Any) -> dict[Capability, str]:
    pytorch_only = [
        Capability.IMAGES,
        Capability.LOGIT_BIAS,
        Capability.CONSTRAINTS,
        Capability.REASONING_BUDGET,
        Capability.SAMPLING_MASK,
    ]
    return dict.fromkeys(pytorch_only, 'use engine="pytorch"') | lacking(
        has_experts=any(".experts." in name for name in checkpoint.layout.specs),
        is_quantised=checkpoint.is_quantised or config.model_format not in (None, "hf"),
    )


def from_pretrained(checkpoint: Checkpoint, request: ModelRequest, config: Any, **arguments: Any) -> Any:
    # A release drops the arguments that it does not know. The older ones only store the tokenizer.
    arguments |= {"tokenizer": None, "trust_remote_code": request.trust_remote_code}
    return import_engine().from_pretrained(checkpoint.place, engine_config=config, **arguments)


class TurbomindDriver(Driver):
    """Its requests. turbomind_updates.py has a subclass for each way in which a release takes weights."""

    def __init__(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> None:
        self.devices = [torch.device("cuda", index) for index in indices]
        self.lacking = lacking_for(checkpoint, config)
        self._scoring = {"max_new_tokens": 1, "output_logits": "all"}
        self._specs = checkpoint.layout.specs
        self._is_cumulative = not RELEASES.is_in(support.TURBOMIND_YIELDS_DELTAS)  # each output repeats the last
        self._resampler = Resampler(checkpoint.info)
        self._asleep: set[str] = set()
        self.empty_caches()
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

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        engine.close()
        if executor := getattr(engine, "health_executor", None):
            executor.shutdown()

    def _start(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, indices: list[int]) -> Any:
        config.devices, config.empty_init = indices, not checkpoint.has_weights
        return from_pretrained(checkpoint, request, config)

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
    # TurboMind counts its noise from the start of a request, so one that continues a sample or a chat needs a new seed.
    key = f"{job.seed},{sample.index},{len(sample.token_ids)}"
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
