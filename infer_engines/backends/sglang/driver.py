"""SGLang's `Engine`, with its event loop run by whoever waits, and each of its returned failures raised."""

import asyncio
import json
import signal
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from infer_engines.backends.base import ModelInfo
from infer_engines.backends.sglang import scheduler
from infer_engines.errors import EngineError, WeightSyncError
from infer_engines.weights.transfer.grouping import Tensors

_Result = TypeVar("_Result")

_POLL_SECONDS = 0.1
_IDLE_SECONDS = 120.0  # for the scheduler to finish the step of a request that was aborted


class Driver:
    def __init__(self, arguments: dict[str, Any], info: ModelInfo, last_error: Path) -> None:
        from sglang.srt.managers import io_struct

        self.arguments, self._io = arguments, io_struct
        self._last_error = last_error  # which a scheduler writes as it fails
        try:
            self.engine = _engine_class(info, last_error)(**arguments)
        except (Exception, SystemExit) as error:
            cause = self._cause() or f"{type(error).__name__}: {error}"
            raise EngineError(f"SGLang could not start: {cause}") from error
        self.manager = self.engine.tokenizer_manager
        self.wait(self._listen())

    def wait(self, awaitable: Awaitable[_Result]) -> _Result:
        """SGLang's own calls would wait for ever on a scheduler that has died."""
        future = asyncio.ensure_future(awaitable, loop=self.engine.loop)
        while not future.done():
            self.check_alive()
            self.engine.loop.run_until_complete(asyncio.wait([future], timeout=_POLL_SECONDS))
        return future.result()

    def check_alive(self) -> None:
        for process in self.engine._scheduler_init_result.scheduler_procs:  # noqa: SLF001
            if not process.is_alive():
                cause = self._cause() or f"exit status {process.exitcode}"
                raise EngineError(f"SGLang's scheduler has died, with {cause}")

    def state(self) -> dict[str, Any]:
        request = self._io.RpcReqInput(method=scheduler.STATE_METHOD, parameters={})
        return dict(json.loads(self.wait(self.manager.rpc_communicator(request))[0].message))

    def flush_cache(self) -> None:
        if not (reply := self.wait(self.manager.flush_cache(_IDLE_SECONDS))).success:
            raise EngineError(f"SGLang did not flush its cache: {reply.message}")

    def begin_update(self) -> None:
        self._update(self.manager.begin_weight_update(self._io.BeginWeightUpdateReqInput()))

    def write(self, tensors: Tensors) -> None:
        payloads = self.engine.serialize_tensors_per_rank([*tensors.items()], None)
        request = self._io.UpdateWeightsFromTensorReqInput(serialized_named_tensors=payloads, flush_cache=False)
        self._update(self.manager.update_weights_from_tensor(request))

    def end_update(self) -> None:
        self._update(self.manager.end_weight_update(self._io.EndWeightUpdateReqInput()))

    def release(self, *tags: str) -> None:
        self.wait(self.manager.release_memory_occupation(self._io.ReleaseMemoryOccupationReqInput(tags=[*tags])))

    def resume(self, *tags: str) -> None:
        self.wait(self.manager.resume_memory_occupation(self._io.ResumeMemoryOccupationReqInput(tags=[*tags])))

    def close(self) -> None:
        self.engine.shutdown()

    def _cause(self) -> str:
        return self._last_error.read_text() if self._last_error.exists() else ""

    async def _listen(self) -> None:
        self.manager.auto_create_handle_loop()  # which takes SIGQUIT again
        self.engine.loop.add_signal_handler(signal.SIGQUIT, lambda: None)

    def _update(self, call: Awaitable[tuple[bool, str]]) -> None:
        succeeded, message = self.wait(call)
        if not succeeded:
            raise WeightSyncError(f"SGLang did not take the weights: {message}")


def _plain(tokenizer: Any) -> Any:
    """For constraints and thoughts. The scheduler's process could not import a class from a model's own code."""
    from transformers import PreTrainedTokenizerFast

    if not tokenizer.is_fast:
        return None
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, eos_token=tokenizer.eos_token)


def _engine_class(info: ModelInfo, last_error: Path) -> Any:
    from sglang.srt.entrypoints.engine import Engine, init_tokenizer_manager

    for_sampler = replace(info, tokenizer=_plain(info.tokenizer), generation_config=None, vision=None)

    class IdsEngine(Engine):  # type: ignore[misc]
        run_scheduler_process_func = staticmethod(partial(scheduler.run, for_sampler, last_error))

        @staticmethod
        def init_tokenizer_manager_func(*arguments: Any) -> Any:
            # A failing scheduler sends this signal, on which SGLang would kill us before we could say why.
            signal.signal(signal.SIGQUIT, lambda *_: None)
            return init_tokenizer_manager(*arguments)

        @classmethod
        def _launch_detokenizer_subprocesses(cls, **_: Any) -> tuple[list[Any], list[str]]:
            return [], []  # without a tokenizer nothing is sent to one

    return IdsEngine
