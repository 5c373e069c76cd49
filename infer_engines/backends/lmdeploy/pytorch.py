"""LMDeploy's PyTorch engine, on one device and in this process."""

import asyncio
import contextlib
import gc
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from infer_engines import devices
from infer_engines.backends.base import Failure, GenerateJob, Job, ModelInfo, ModelRequest, Output
from infer_engines.backends.external.checkpoint import Checkpoint
from infer_engines.backends.lmdeploy.driver import Driver, Session
from infer_engines.backends.lmdeploy.sampler_hook import HookedSample, SamplerHook
from infer_engines.backends.lmdeploy.support import check_tying
from infer_engines.errors import EngineError
from infer_engines.protocol import Capability
from infer_engines.sampling.extras import check_extras
from infer_engines.sampling.sampler import Sample

_CHECK_VARIABLE = "LMDEPLOY_ENABLE_CHECK_ENV"
_POLL_SECONDS = 0.001
_IMAGE_MODEL_TYPES = ("llava", "qwen2_vl", "qwen2_5_vl")


def import_engine() -> Any:
    # The check runs in a spawned process, which would run a script with no __main__ guard again.
    with contextlib.ExitStack() as restore:
        if _CHECK_VARIABLE not in os.environ:  # it is read once, as LMDeploy is imported
            os.environ[_CHECK_VARIABLE] = "0"
            restore.callback(os.environ.pop, _CHECK_VARIABLE)
        from lmdeploy.pytorch.engine import Engine
    return Engine


def lacking_for(checkpoint: Checkpoint, config: Any) -> dict[Capability, str]:
    is_quantised = checkpoint.is_quantised or config.model_format
    lacking = dict.fromkeys([Capability.WEIGHT_UPDATE, Capability.SLEEP] * bool(is_quantised), "the model is quantised")
    if reason := _why_no_images(checkpoint, config):
        lacking[Capability.IMAGES] = reason
    return lacking


class _PytorchSession(Session):
    async def _end(self, instance: Any) -> None:
        await instance.async_end(self.id)  # before 0.15 a request does not do this itself


class PytorchDriver(Driver):
    def __init__(self, checkpoint: Checkpoint, request: ModelRequest, config: Any, device: torch.device) -> None:
        self.devices = [device]
        self._info = checkpoint.info
        self._scoring = {"max_new_tokens": 0, "output_logits": "all"}
        self._asleep: set[str] = set()
        self._has_discarded = False
        self._forwards_under_way = 0
        self._engine = self._start(checkpoint, request, config)
        self.max_num_seqs = self._engine.engine_config.max_batch_size
        self.max_model_len = min(checkpoint.info.max_model_len, self._engine.max_session_len)
        self.lacking = lacking_for(checkpoint, config)
        self._hook = SamplerHook(self._engine.executor.model_agent, checkpoint.info, device)
        self._count_forwards(self._engine.executor)

    def check(self, job: GenerateJob) -> None:
        check_extras(job, "lmdeploy")

    def check_model(self, checkpoint: Checkpoint) -> None:
        check_tying(checkpoint, self._engine.executor.model_agent.patched_model.get_model())

    def check_alive(self) -> None:
        main = None if self._engine is None else self._engine._loop_main  # noqa: SLF001
        if main is not None and main.done():
            cause = None if main.cancelled() else main.exception()
            raise EngineError(f"LMDeploy's engine has stopped, with {cause!r}: load a new one") from cause

    def session(self, job: Job, emit: Callable[[Output], None]) -> Session:
        return _PytorchSession(self._engine, emit, multimodal=_multimodal(self._info, job))

    async def generate(self, session: Session, sample: Sample) -> bool:
        hooked, job = HookedSample(session, sample), sample.job
        is_first = not sample.generated

        def read(output: Any) -> bool:
            nonlocal is_first
            for token_id in output.token_ids:
                token = hooked.unconfirmed.popleft() if hooked.unconfirmed else None
                if isinstance(token, Failure):
                    raise token.error
                if token is None or token.token_id != token_id:
                    raise EngineError("LMDeploy went on with another token than the one that was sampled")
                if is_first:
                    token.cached_tokens, is_first = self._cached_tokens(job), False
                session.emit(token)
                if token.finish_reason:
                    return True
            return False

        settings = {
            "max_new_tokens": job.max_tokens - sample.generated,
            "stop_token_ids": [*job.decoding.stop_token_ids],
        }
        self._hook.active.add(hooked)
        try:
            return await session.request(sample.token_ids.copy(), settings, read)
        finally:
            self._hook.active.remove(hooked)

    async def drain(self) -> None:
        engine = self._engine
        while engine.req_manager.is_loop_alive() and (
            engine.req_manager.has_requests() or engine.scheduler.sessions or self._forwards_under_way
        ):
            await asyncio.sleep(_POLL_SECONDS)

    async def begin_update(self) -> None:
        self.check_alive()
        self._wake({"weights"})

    def flush_cache(self) -> None:
        self.check_alive()
        scheduler = self._engine.scheduler
        while scheduler.block_trie.evict(self._engine.cache_config.num_gpu_blocks):
            pass
        if scheduler.block_trie.leaves:
            raise EngineError("LMDeploy did not empty its prefix cache")

    def kv_blocks(self) -> tuple[int, int]:
        scheduler = self._engine.scheduler
        sequences = [sequence for session in scheduler.sessions.values() for sequence in session.sequences.values()]
        used = {int(block) for sequence in sequences for block in sequence.logical_blocks.get_real_blocks()}
        return len(used), self._engine.cache_config.num_gpu_blocks

    async def sleep(self, *, discard: bool) -> None:
        if "weights" in self._asleep and (self._has_discarded or not discard):
            return
        self._asleep, self._has_discarded = {"weights", "kv_cache"}, discard
        await self._engine.sleep(2 if discard else 1)

    def wake_up(self) -> None:
        self._wake({"weights", "kv_cache"})

    async def close(self) -> None:
        engine, self._engine = self._engine, None
        engine.close()
        if (main := engine._loop_main) is not None:  # noqa: SLF001
            await asyncio.wait([main])

    def _start(self, checkpoint: Checkpoint, request: ModelRequest, config: Any) -> Any:
        if not checkpoint.has_weights:  # empty_init is only for the Ray executor
            save_file({}, Path(checkpoint.place, "model.safetensors"))
        thresholds = gc.get_threshold()
        try:
            with devices.generators_kept(self.devices[0]):
                return import_engine()(checkpoint.place, config, trust_remote_code=request.trust_remote_code)
        finally:
            gc.set_threshold(*thresholds)

    def _cached_tokens(self, job: GenerateJob) -> int:
        """The least of any sample's, since the others find the prompt that the first has just computed."""
        begun = [hooked for hooked in self._hook.active if hooked.sample.job is job and hooked.sample.generated]
        sessions = filter(None, (self._engine.scheduler.sessions.get(hooked.session.id) for hooked in begun))
        return min((each.cached_tokens for session in sessions for each in session.sequences.values()), default=0)

    def _count_forwards(self, executor: Any) -> None:
        """The engine sends a step ahead, so one can be under way when no request is left."""
        send, receive = executor.forward_async, executor.get_output_async

        async def forward_async(inputs: Any) -> None:
            self._forwards_under_way += 1
            await send(inputs)

        async def get_output_async() -> Any:
            output = await receive()
            self._forwards_under_way -= 1
            return output

        executor.forward_async, executor.get_output_async = forward_async, get_output_async


def _why_no_images(checkpoint: Checkpoint, config: Any) -> str | None:
    if checkpoint.info.vision is None:
        return checkpoint.info.why_no_vision
    if checkpoint.config.model_type not in _IMAGE_MODEL_TYPES:
        return f"it takes them for the model types {', '.join(_IMAGE_MODEL_TYPES)}"
    if getattr(config, "language_model_only", False) or getattr(config, "disable_vision_encoder", False):
        return "its vision encoder is turned off"
    return None


def _multimodal(info: ModelInfo, job: Job) -> list[dict[str, Any]] | None:
    """A job's images as the engine's models take them. Each family has a form of its own."""
    if not (job.images and info.vision):
        return None
    return [
        {**image.inputs, "offset": start, "image_tokens": len(image.body), "image_token_id": info.vision.placeholder_id}
        for image, start in zip(job.images, info.vision.starts(job.token_ids, job.images), strict=True)
    ]
