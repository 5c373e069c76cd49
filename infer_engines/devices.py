"""All that differs between CPU, CUDA and Ascend NPU."""

import contextlib
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import torch

from infer_engines import checks, cpu
from infer_engines.errors import BackendUnavailableError, UnsupportedError

STREAM_PRIORITY = -1  # which puts an engine's kernels before a trainer's
_ACCELERATORS = ("cuda", "npu")  # torch_npu adds `torch.npu` as torch is imported
_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
}


def resolve_device(device: str | torch.device) -> torch.device:
    """A device that exists here, with its index spelt out. `auto` is the first accelerator found, or the CPU."""
    if device == "auto":
        device = next((kind for kind in _ACCELERATORS if _is_available(kind)), "cpu")
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", *_ACCELERATORS) or not (index or "0").isdecimal():
        raise UnsupportedError(f"device={str(device)!r} is not one of auto, cpu, cuda, cuda:N, npu and npu:N")
    if kind == "cpu":
        return torch.device("cpu")
    count = _runtime(kind).device_count() if _is_available(kind) else 0
    if int(index or 0) >= count:
        raise BackendUnavailableError(f"device={str(device)!r} is not available: torch sees {count} {kind} devices")
    return torch.device(kind, int(index) if index else _runtime(kind).current_device())


def available() -> list[str]:
    kinds = filter(_is_available, _ACCELERATORS)
    return ["cpu", *(f"{kind}:{index}" for kind in kinds for index in range(_runtime(kind).device_count()))]


def describe(device: str) -> str:
    kind, _, index = device.partition(":")
    if kind != "cpu":
        properties = _runtime(kind).get_device_properties(int(index))
        return f"{properties.name}, {properties.total_memory / 2**30:.0f} GiB"
    instructions = f"{torch.backends.cpu.get_cpu_capability()}, {'with' if cpu.has_bf16() else 'without'} bf16"
    return f"{torch.get_num_threads()} threads, {instructions}, {cpu.free_bytes() / 2**30:.0f} GiB free"


def model_name(device: torch.device) -> str:
    """The same for devices that run the same kernels."""
    if device.type == "cpu":
        return f"a CPU with {torch.backends.cpu.get_cpu_capability()}"
    return str(_runtime(device.type).get_device_name(device.index))


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype | None:
    """None for `auto`."""
    name = checks.one_of("dtype", str(dtype).removeprefix("torch."), ["auto", *_DTYPES])
    return _DTYPES.get(name)


def default_dtype(device: torch.device, saved: object) -> torch.dtype:
    """The checkpoint's, except on a CPU that would have to emulate 16-bit arithmetic."""
    if device.type == "cpu" and not cpu.has_bf16():
        return torch.float32
    return _DTYPES.get(str(saved).removeprefix("torch."), torch.float32)


def free_bytes(device: torch.device) -> int:
    """What torch could allocate, which includes the blocks that it has reserved and does not use."""
    if device.type == "cpu":
        return cpu.free_bytes()
    runtime = _runtime(device.type)
    return int(runtime.mem_get_info(device)[0] + runtime.memory_reserved(device)) - allocated_bytes(device)


def free_bytes_within(device: torch.device, share: float | None) -> int:
    """As `free_bytes`, for a process that may use only that share of an accelerator."""
    if share in (None, 1):
        return free_bytes(device)
    total = _runtime(device.type).mem_get_info(device)[1]
    return max(min(free_bytes(device), int(share * total) - allocated_bytes(device)), 0)


def fragmented_bytes(device: torch.device) -> int:
    """Those of `free_bytes` that lie between tensors, which torch gives only to the stream that allocated them."""
    if device.type == "cpu":
        return 0
    return int(_runtime(device.type).memory_stats(device).get("inactive_split_bytes.all.current", 0))


def indices_in_use(kind: str) -> list[int]:
    """Of the accelerators on which this process holds memory. Asking starts none of them."""
    count = _runtime(kind).device_count() if _is_available(kind) else 0
    return [index for index in range(count) if _runtime(kind).memory_reserved(index)]


def allocated_bytes(device: torch.device) -> int:
    """By this process's tensors. torch keeps no count for a CPU."""
    return 0 if device.type == "cpu" else int(_runtime(device.type).memory_allocated(device))


def activate(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Make `device` the current one for a block. Each thread has its own, and ours start on device 0."""
    if device.type == "cpu":
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[Any] = _runtime(device.type).device(device)
    return scope


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    """Whatever the block seeds or draws, torch's generators go on as before: the CPU's, and all of `device`'s kind."""
    with contextlib.ExitStack() as restore:
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":  # torch.manual_seed seeds every device, and not only the current one
            runtime = _runtime(device.type)
            restore.callback(runtime.set_rng_state_all, runtime.get_rng_state_all())
        yield


def is_accelerator(device: torch.device) -> bool:
    return device.type != "cpu"


def is_cuda(device: torch.device) -> bool:
    return device.type == "cuda"


def has_float64(device: torch.device) -> bool:
    return device.type not in ("npu", "mps")


def send(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Numbers or a tensor from the host. Only a copy from pinned memory never waits for the work in a GPU's queue."""
    tensor = torch.as_tensor(values, dtype=dtype, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


class Download:
    """A tensor on its way to the host. `tolist` or `cpu` would also wait for all the work that is queued later.

    On a CPU it is the very tensor, so nothing may write to that before `wait`.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        self._arrived = None
        if tensor.is_cuda:
            self._tensor = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True)
            self._arrived = current_stream(tensor.device).record_event()
        else:
            self._tensor = tensor.to("cpu")

    def wait(self) -> torch.Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._tensor


def inference_mode(mode: bool = True) -> contextlib.AbstractContextManager[Any]:
    """For the caller's thread. Ctrl-C can skip the exit of torch's Python wrapper, and leave a trainer in that mode."""
    return torch._C._InferenceMode(mode)  # noqa: SLF001


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        _runtime(device.type).synchronize(device)


def new_stream(device: torch.device) -> Any:
    """On CUDA alone. Its priority also takes it from a pool that few others use."""
    return _runtime("cuda").Stream(device, priority=STREAM_PRIORITY) if device.type == "cuda" else None


def current_stream(device: torch.device) -> Any:
    return None if device.type == "cpu" else _runtime(device.type).current_stream(device)


def on_stream(device: torch.device, stream: Any) -> contextlib.AbstractContextManager[Any]:
    """Make it the current one for a block, and then put the caller's back."""
    return contextlib.nullcontext() if stream is None else _runtime(device.type).stream(stream)


def empty_cache(device: torch.device) -> None:
    """Give memory that the allocator holds but does not use back to the system."""
    if device.type != "cpu":
        with activate(device):
            _runtime(device.type).empty_cache()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


def empty_caches() -> None:
    """On every accelerator in use, before another process allocates there."""
    for kind in _ACCELERATORS:
        if indices_in_use(kind):
            _runtime(kind).empty_cache()


def _runtime(kind: str) -> Any:
    return getattr(torch, kind)


def _is_available(kind: str) -> bool:
    return hasattr(torch, kind) and bool(_runtime(kind).is_available())
