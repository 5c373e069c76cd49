"""Chooses the fastest way to run the model on its device that also passes a trial against the plain way."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch

from infer_engines import devices
from infer_engines.backends.base import ModelInfo
from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape, use_paged_attention_
from infer_engines.backends.native.cpu.fusions import Fusions
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.library import NotHereError
from infer_engines.backends.native.cpu.linears import Linears
from infer_engines.backends.native.cpu.recorder import CpuRecorder
from infer_engines.backends.native.cuda.recorder import CudaRecorder
from infer_engines.backends.native.graphs.runner import GraphRunner, Recorder
from infer_engines.backends.native.runner import AttentionKernel, Runner, inference_on
from infer_engines.backends.native.startup import self_test
from infer_engines.errors import UnsupportedError
from infer_engines.models.local import LocalModel

logger = logging.getLogger("swiftlite")


@dataclass(frozen=True)
class Wishes:
    """Each is True if it must be used, False if it must not, and None where it helps."""

    kernels: bool | None
    graphs: bool | None
    pack_weights: bool | None


@dataclass(frozen=True)
class Path:
    attention: AttentionKernel | None = None
    linears: Linears | None = None
    fusions: Fusions | None = None
    recorder: type[Recorder] | None = None

    def prepare_(self, view: Any) -> Any:
        return use_paged_attention_(self.speed_up_(view))

    def speed_up_(self, view: Any) -> Any:
        if self.linears:
            self.linears.use_in_(view)
        if self.fusions:
            self.fusions.use_in_(view)
        return view

    def runner(self, cache: KVCache, max_num_seqs: int, max_model_len: int) -> Runner:
        if self.attention and self.recorder:
            return GraphRunner(cache, self.attention, self.recorder, max_num_seqs, max_model_len)
        return Runner(cache, self.attention)


def choose_path(model: LocalModel, info: ModelInfo, shapes: Sequence[LayerShape], wishes: Wishes) -> Path:
    def if_sound(option: str, wish: bool | None, make: Callable[[], Path]) -> Path | None:
        if wish is False:
            return None
        try:
            return _tried(make(), model, info, shapes)
        except Exception as error:  # a compiler and a driver each have errors of their own
            reason = str(error).strip() or type(error).__name__
            if wish:
                raise UnsupportedError(f"the native backend cannot use {option}=True: {reason}") from error
            level = logging.INFO if isinstance(error, NotHereError) else logging.WARNING
            logger.log(level, "The native engine runs as with %s=False, which is slower: %s.", option, reason)
            return None

    packs = wishes.pack_weights
    make = _triton_path if devices.is_cuda(model.device) else partial(_c_path, model, shapes, packs)
    path = if_sound("kernels", wishes.kernels, make)
    path = path or Path(linears=Linears(model, None, packs=packs) if model.device.type == "cpu" else None)
    return if_sound("graphs", wishes.graphs, partial(_with_graphs, path, model)) or path


def describe_kernels() -> str:
    try:
        Kernels(torch.float32)
        on_cpu = "built"
    except NotHereError as error:
        on_cpu = f"none, since {error}"
    return f"CPU kernels: {on_cpu}. CUDA kernels: Triton is {'' if find_spec('triton') else 'not '}installed"


def _c_path(model: LocalModel, shapes: Sequence[LayerShape], packs: bool | None) -> Path:
    if model.device.type != "cpu":
        raise NotHereError(f"there are none for {model.device.type}")
    kernels = Kernels(model.dtype)
    attention = kernels.attend if all(map(kernels.takes_layer, shapes)) else None
    return Path(attention, Linears(model, kernels, packs=packs), Fusions(kernels))


def _triton_path() -> Path:
    if find_spec("triton") is None:
        raise NotHereError("Triton is not installed")
    from infer_engines.backends.native.cuda.attention import attend

    return Path(attend)


def _with_graphs(path: Path, model: LocalModel) -> Path:
    if path.attention is None:
        raise NotHereError("they need the attention kernel")
    if devices.is_cuda(model.device):
        return replace(path, recorder=CudaRecorder)
    if model.quantised:
        raise NotHereError("a quantised layer may compute where torch does not see it")
    return replace(path, recorder=CpuRecorder)


def _tried(path: Path, model: LocalModel, info: ModelInfo, shapes: Sequence[LayerShape]) -> Path:
    with inference_on(model.device):
        if path.attention and not path.recorder:
            for shape in set(shapes):
                self_test.compare_attention(path.attention, shape, model.device)
        runner = path.runner(
            self_test.small_cache(shapes, model.device), max_num_seqs=2, max_model_len=self_test.LENGTH
        )
        self_test.compare_logits(runner, path.prepare_(model.view()), model, info)
    if isinstance(runner, GraphRunner) and runner.obstacle:
        raise NotHereError(runner.obstacle)  # of which the runner has already warned
    return path
