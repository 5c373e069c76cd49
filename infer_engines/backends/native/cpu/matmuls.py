"""A CPU's matmuls for a linear layer, and a benchmark that finds the fastest for each number of rows."""

import contextlib
import json
import os
import platform
import time
from collections.abc import Callable, Mapping

import torch
import xxhash
from torch import Tensor
from torch.nn import functional

from infer_engines.backends.native.cpu.build import cache_folder
from infer_engines.backends.native.runner import inference_on

Matmul = Callable[[Tensor, Tensor, Tensor | None], Tensor]  # of the input, the weight and the bias
Timings = dict[str, list[float]]  # seconds, for each of `ROWS`

ROWS = (1, 8, 24, 64, 256)
ROW_LIMITS = (2, 12, 40, 128)  # up to which each of them stands for a batch
PACKED = "packed"

_TYPICAL_BATCH = 32
_MOST_TRANSPOSED = 1024  # rows. For a vision encoder's thousands, turning the product back costs more than it saves
_BENCHMARK_BYTES = 96 << 20  # more than a cache holds, so that the weights come from memory as a model's do
_REPEATS = 3

_timings: dict[str, Timings] = {}


def can_pack_weights(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether oneDNN has a packed matmul for this dtype here."""
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    if dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())  # noqa: SLF001
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())  # noqa: SLF001
    return dtype == torch.float32


def pack_weight(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_BATCH)  # noqa: SLF001
    return packed


def transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """With the weight as the left operand, a BLAS does not copy it into panels first."""
    columns = x.reshape(-1, x.shape[-1]).T
    if columns.shape[1] > _MOST_TRANSPOSED:
        return functional.linear(x, weight, bias)
    product = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
    return product.T.contiguous().view(*x.shape[:-1], -1)


def onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The weight may be packed."""
    rows = x.shape[:-1].numel()
    if spare := _rounded(rows) - rows:
        return onednn(functional.pad(x.reshape(rows, -1), (0, 0, 0, spare)), weight, bias)[:rows].view(
            *x.shape[:-1], -1
        )
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")  # noqa: SLF001
    return output


def _rounded(rows: int) -> int:
    """oneDNN compiles a kernel for each number of rows and keeps it, so memory would creep for thousands of steps."""
    step = 1 if rows <= 4 else max(4, (1 << rows.bit_length()) // 16)  # eight sizes to a doubling
    return -(-rows // step) * step


def timings_of(matmuls: Mapping[str, Matmul], shape: torch.Size, dtype: torch.dtype) -> Timings:
    """Kept on disk, so that later engines start at once and round as this one does."""
    machine = platform.machine(), _processor(), torch.get_num_threads(), torch.__version__
    key = xxhash.xxh3_64_hexdigest(repr((machine, sorted(matmuls), tuple(shape), dtype, ROWS)).encode())
    if key not in _timings:
        path = (folder := cache_folder()) and folder / f"matmuls-{key}.json"
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            saved = json.loads(path.read_text()) if path else {}
            _timings[key] = {name: [float(saved[name][str(rows)]) for rows in ROWS] for name in matmuls}
            return _timings[key]
        with inference_on(torch.device("cpu")):
            _timings[key] = timings = _benchmark(matmuls, shape, dtype)
        with contextlib.suppress(OSError):
            if path:
                draft = path.with_suffix(f".{os.getpid()}")
                draft.write_text(json.dumps({name: dict(zip(ROWS, timings[name], strict=True)) for name in timings}))
                draft.replace(path)
    return _timings[key]


def _benchmark(matmuls: Mapping[str, Matmul], shape: torch.Size, dtype: torch.dtype) -> Timings:
    columns, depth = min(shape[0], _BENCHMARK_BYTES // (shape[1] * dtype.itemsize)), shape[1]
    count = _BENCHMARK_BYTES // (columns * depth * dtype.itemsize)
    weights = [torch.full((columns, depth), 0.01, dtype=dtype, device="cpu") for _ in range(count)]
    packed = list(map(pack_weight, weights)) if PACKED in matmuls else []
    timings = {name: [float("inf")] * len(ROWS) for name in matmuls}
    for index, rows in enumerate(ROWS):
        x = torch.ones(1, rows, depth, dtype=dtype, device="cpu")
        used = max(count * 16 // max(rows, 16), 1)  # with many rows, where a weight comes from hardly counts
        for repeat in range(_REPEATS):
            for name, matmul in matmuls.items():
                started = time.perf_counter()
                for weight in ((packed if name == PACKED else weights) * _REPEATS)[repeat * used : (repeat + 1) * used]:
                    matmul(x, weight, None)
                timings[name][index] = min(timings[name][index], (time.perf_counter() - started) / used)
    return timings


def _processor() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:  # noqa: PTH123
        return "".join(sorted({line for line in lines if line.startswith(("model", "cpu family", "CPU part"))}))
    return platform.processor()
