"""TurboMind from 0.14: updates and sleep, by building the native model again behind the same Python object.

The native model packs its weights once, in a layout that depends on the GPU, so nothing can be written into it. An
update is staged on the host and checked first. Only then is the old model freed, since two would not fit.

model = TurboMind.from_pretrained(path)
model.load_weights(state_dict)
"""

import asyncio
import contextlib
import copy
import gc
import importlib
import itertools
import os
import queue
import shutil
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Any

from .patch import Function, Patch, around
from .turbomind_weights import HostWeights, MemoryCheckpoint, Tensors

_MODULE = "lmdeploy.turbomind.turbomind"
_MODEL = f"{_MODULE}:TurboMind"
_INSTANCE = f"{_MODULE}:TurboMindInstance"
_IMPORT, _EXPORT = "TM_GEMM_IMPORT", "TM_GEMM_EXPORT"
_STOP_SECONDS = 60.0

_environment_lock = threading.Lock()


class _State:
    """What outlives each native model. It must hold no reference to one."""

    def __init__(self, build: Function, model_path: str, arguments: dict[str, Any]) -> None:
        self.build = build  # upstream's `_from_hf`
        self.arguments = copy.deepcopy(arguments)  # which writes its choices into the engine's config
        self.folder = Path(tempfile.mkdtemp(prefix="turbomind-"))
        self.remove_folder = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)
        for file in [*Path(model_path).glob("config.json"), *Path(model_path).glob("*.py")]:
            shutil.copyfile(file, self.folder / file.name)  # a trainer may remove its old checkpoint
        self.mappings: list[Function] = []
        self.weights = HostWeights()
        self.staged: Tensors = {}
        self.is_asleep = False
        self.is_closed = False
        self.changing = threading.RLock()  # one update, sleep or wake-up at a time
        self.lock = threading.Lock()  # for `running`, and the model's `_engine_created`
        self.running: set[object] = set()
        self.instances: weakref.WeakSet[Any] = weakref.WeakSet()


@around
def _remembering(build: Function, self: Any, model_path: str, **arguments: Any) -> tuple[Any, Any]:
    state = self._rebuilds = _State(build, model_path, arguments)
    native, loader = build(self, model_path=model_path, **arguments)
    state.mappings = list(getattr(loader.model, "_loader_mappings", []))
    loader.model_path = _Files(model_path, state.weights)
    return native, loader


class _Files:
    """Stands in for the path in the first load."""

    def __init__(self, folder: str, weights: HostWeights) -> None:
        self.folder, self.weights = folder, weights


@around
def _also_from_memory(create_checkpoint: Function, source: Any, **options: Any) -> Any:
    if isinstance(source, MemoryCheckpoint):
        return source
    if not isinstance(source, _Files):
        return create_checkpoint(source, **options)
    tensors = create_checkpoint(source.folder, **options)._data
    source.weights.map_from(source.folder, tensors)
    checkpoint = MemoryCheckpoint(tensors)
    source.weights.needed = checkpoint.read
    return checkpoint


@contextlib.contextmanager
def _changing(model: Any) -> Iterator[_State]:
    if (state := getattr(model, "_rebuilds", None)) is None or state.is_closed:
        raise RuntimeError("this needs a TurboMind that was made with the patch on, and that is not closed")
    if model.engine_config.nnodes > 1:
        raise RuntimeError("a TurboMind that spans machines can neither reload nor sleep")
    with state.changing:
        yield state


def _release_memory(model: Any) -> None:
    """TurboMind allocates outside torch, and gives its KV cache a share of what the driver then has free."""
    import torch

    for device in model.devices:
        with torch.cuda.device(device):
            torch.cuda.synchronize()  # only then does CUDA's pool give up the old weights
            torch.cuda.empty_cache()


def _free(model: Any) -> None:
    state = model._rebuilds
    with state.lock:
        if state.running:
            raise RuntimeError(f"TurboMind still runs {len(state.running)} requests: let them end, or cancel them")
        model._engine_created = False
        for instance in state.instances:  # each native handle has a bare pointer into the native model
            instance._model_inst = None
    model.source_model = None  # it holds the native model's streams and allocators
    model.model_comm = None
    gc.collect()
    _release_memory(model)


def _rebuild(model: Any, tensors: Tensors) -> None:
    _free(model)
    try:
        _build(model, MemoryCheckpoint(tensors))
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # or whoever keeps the error keeps half a model
        _free(model)
        raise


def _build(model: Any, checkpoint: MemoryCheckpoint) -> None:
    """The steps of `TurboMind.__init__`."""
    import torch

    state = model._rebuilds
    model.model_comm, loader = state.build(model, model_path=str(state.folder), **copy.deepcopy(state.arguments))
    model.source_model, loader.model_path = loader.model, checkpoint
    with torch.cuda.device(model.devices[0]):
        loader.export()
    model._process_weights()
    model._create_engine()
    state.weights.needed = checkpoint.read


@around
def _tuned_once(create_engine: Function, self: Any) -> None:
    """Each native model would time its GEMM kernels again. The first saves its choices, and the others read them."""
    _release_memory(self)
    with _environment_lock, contextlib.ExitStack() as undo:
        if not {_IMPORT, _EXPORT} & os.environ.keys() and self.engine_config.nnodes == 1:
            file = self._rebuilds.folder / "gemm"
            variable = _IMPORT if file.exists() else _EXPORT
            os.environ[variable] = str(file)
            undo.callback(os.environ.pop, variable)
        create_engine(self)


def _load_weights(
    self: Any, state_dict: Mapping[str, Any], *, finished: bool = True, partial: bool = False, strict: bool = True
) -> None:
    """The tensors have a checkpoint's names. With `finished=False` they are only staged, and more may follow.

    The last call's `partial` keeps the weights that were not sent. Its `strict=False` lets a complete update have other
    names than the last, as when a model's experts can be stored either apart or together.
    """
    with _changing(self) as state:
        try:
            state.staged |= _on_host(state_dict, state.mappings)
        except BaseException:
            state.staged = {}
            raise
        if finished:
            tensors, state.staged = state.staged, {}
            _commit(self, tensors, partial=partial, strict=strict)


def _on_host(state_dict: Mapping[str, Any], mappings: list[Function]) -> Tensors:
    import torch

    copies = {}
    for name, tensor in state_dict.items():
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
        for mapping in mappings:
            name = mapping(name)
        copies[name] = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    return copies


def _commit(model: Any, tensors: Tensors, *, partial: bool, strict: bool) -> None:
    state = model._rebuilds
    if not tensors:
        raise ValueError("the update has no tensors")
    if partial:
        state.weights.check_partial(tensors)
        tensors |= state.weights.in_memory(but=tensors)
    elif strict:
        state.weights.check_complete(tensors)
    if not state.is_asleep and (not partial or state.weights.are_enough(tensors)):
        _rebuild(model, tensors)
    (state.weights.keep if partial else state.weights.replace)(tensors)


def _abandon_update(self: Any) -> None:
    """Drops what is staged, so that the next call starts a new update."""
    with _changing(self) as state:
        state.staged = {}


@around
def _staging(update_params: Function, self: Any, request: Any) -> None:
    """Upstream opens the request's IPC handles, and puts the tensors on a queue that nothing makes."""
    with _changing(self):
        self._update_params_que, self._export_iter = queue.SimpleQueue(), itertools.repeat(None)
        try:
            update_params(self, request.model_copy(update={"finished": False}))
            self.load_weights(self._update_params_que.get(), finished=request.finished)
        except BaseException:
            self.abandon_update()
            raise


async def _sleep(self: Any, level: int = 1) -> None:
    """Either level frees the whole native model. Level 1 keeps the weights on the host."""
    if level not in (1, 2):
        raise ValueError(f"level must be 1 or 2, not {level!r}")
    with _changing(self) as state:
        running = state.running
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_STOP_SECONDS):
            while running:  # LMDeploy's pipeline has cancelled them, without waiting
                await asyncio.sleep(0.01)
    with _changing(self) as state:
        kept = state.weights.in_memory() if level == 1 else {}
        _free(self)
        state.weights.keep(kept)
        state.is_asleep = True


def _wakeup(self: Any, tags: list[str] | None = None) -> None:
    """The weights come back with the KV cache. If a sleep has discarded them, both come with the next update."""
    with _changing(self) as state:
        if tags is not None and "kv_cache" not in tags:
            return
        if not self._engine_created and state.weights.are_enough(tensors := state.weights.in_memory()):
            _rebuild(self, tensors)
        state.is_asleep = False


@around
def _letting_go(close: Function, self: Any) -> None:
    if (state := getattr(self, "_rebuilds", None)) is not None:
        self.source_model, state.staged, state.is_closed = None, {}, True
        state.weights.keep({})
        state.remove_folder()
    close(self)


@around
def _zero_without_an_engine(get_metrics: Function, self: Any) -> Any:
    """LMDeploy's server asks for them on a timer."""
    from lmdeploy.messages import ScheduleMetrics

    with self._rebuilds.lock if hasattr(self, "_rebuilds") else contextlib.nullcontext():
        return get_metrics(self) if self._engine_created else ScheduleMetrics()


@around
def _tracked(create: Function, self: Any) -> Any:
    """An instance without a handle asks for one again at its next use."""
    if (state := getattr(self.tm_model, "_rebuilds", None)) is None:
        return create(self)
    with state.lock:
        state.instances.add(self)
        return create(self) if self.tm_model._engine_created else None


def _only_with_an_engine(method: Function) -> Function:
    async def call(self: Any, *arguments: Any, **options: Any) -> None:
        if self.tm_model._engine_created:  # otherwise its requests and sessions have gone already
            await method(self, *arguments, **options)

    return call


def _counted(stream: Function) -> Function:
    """A native model that is freed under a request would never answer it."""

    async def infer(self: Any, *arguments: Any, **options: Any) -> AsyncIterator[Any]:
        state, request = getattr(self.tm_model, "_rebuilds", None), object()
        running = state.running if state else set()
        with state.lock if state else contextlib.nullcontext():
            if not self.tm_model._engine_created:
                raise RuntimeError("TurboMind is asleep, is being updated, or has no weights")
            running.add(request)
        try:
            async with contextlib.aclosing(stream(self, *arguments, **options)) as outputs:
                async for output in outputs:
                    if output.status.name in ("FINISH", "CANCEL"):  # a caller need not read on from here
                        running.discard(request)
                    yield output
        finally:
            running.discard(request)

    return infer


def _why_not() -> str | None:
    """Where only the PyTorch engine works, LMDeploy's other patches must still go on."""
    if "lmdeploy" in sys.modules:  # asking for the status must not import it
        try:
            importlib.import_module(_MODULE)
        except Exception as error:
            return f"TurboMind cannot be imported here ({error})"
    return None


PATCH = Patch(
    name="turbomind-rebuilds",
    package="lmdeploy",
    versions=">=0.14",
    reason="TurboMind's update_params, sleep and wakeup all raise AttributeError",
    wraps={
        f"{_MODEL}._from_hf": _remembering,
        f"{_MODEL}._create_engine": _tuned_once,
        f"{_MODEL}.update_params": _staging,
        f"{_MODEL}.sleep": lambda _: _sleep,
        f"{_MODEL}.wakeup": lambda _: _wakeup,
        f"{_MODEL}.close": _letting_go,
        f"{_MODEL}.get_schedule_metrics": _zero_without_an_engine,
        f"{_INSTANCE}._create_model_instance": _tracked,
        f"{_INSTANCE}.async_stream_infer": _counted,
        f"{_INSTANCE}.async_cancel": _only_with_an_engine,
        f"{_INSTANCE}.async_end": _only_with_an_engine,
        "lmdeploy.turbomind.model_loader:create_checkpoint": _also_from_memory,
    },
    adds={f"{_MODEL}.load_weights": _load_weights, f"{_MODEL}.abandon_update": _abandon_update},
    needs=(f"{_MODEL}._process_weights", "lmdeploy.turbomind.model_loader:ModelLoader.export"),
    unless=_why_not,
)
