"""The C kernels as functions of tensors.

They take bare addresses, so each says what its caller must ensure.
"""

import ctypes
from functools import partial
from typing import Any

import torch
from torch import Tensor

from infer_engines.backends.native.attention.interface import AttentionOptions, Plans
from infer_engines.backends.native.attention.kv_cache import KVCache, LayerShape
from infer_engines.backends.native.attention.metadata import BatchMetadata
from infer_engines.backends.native.cpu.build import load_library
from infer_engines.backends.native.cpu.recorder import launch
from infer_engines.backends.native.int8_matrix import GROUP, Int8Matrix
from infer_engines.lora import Lora

Matrix = Tensor | Int8Matrix

_LANES = 16  # of the widest vector
_PANEL = 16  # as in panels.h
_TYPES = {"p": ctypes.c_void_p, "i": ctypes.c_int64, "f": ctypes.c_float}


class KernelLora(ctypes.Structure):
    """The `Lora` of panels.h, for a LoRA that `Kernels.takes_lora`."""

    _fields_ = (("down", ctypes.c_void_p), ("up", ctypes.c_void_p), ("rank", ctypes.c_int64), ("scale", ctypes.c_float))

    def __init__(self, lora: Lora) -> None:
        self._tensors = down, up = lora.down.detach(), lora.up.detach()  # which keeps their memory
        super().__init__(down.data_ptr(), up.data_ptr(), len(down), lora.scale)
        self.shape = len(up), down.shape[1]
        self.padded_rank = -(-len(down) // _PANEL) * _PANEL


class Kernels:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self._library = load_library(dtype)
        self._linear = self.function("linear", "pp iii ppp ppp ppp i")
        self._attend = self.function("attend", "pii pii pii ppi pppp iiiii iiffp p i")
        self._rms_norm = self.function("rms_norm", "ppp ii p ff i")
        self._experts = self.function("experts", "pppp ii pp pp iii pp i")
        self._rotate = self.function("rotate", "pp iii pp i i")

    def function(self, name: str, arguments: str) -> Any:
        """A C function that a graph records. `arguments` has a letter for each: pointer, integer or float."""
        prototype = ctypes.CFUNCTYPE(None, *(_TYPES[letter] for letter in arguments.replace(" ", "")))
        return partial(launch, prototype((name, self._library)))

    def takes(self, weight: Tensor, bias: Tensor | None = None) -> bool:
        """As a matrix of `linear`, or a vector of `rms_norm`."""
        is_readable = _can_read(weight, self.dtype) and (bias is None or _can_read(bias, self.dtype))
        return is_readable and weight.shape[-1] * weight.itemsize % (4 * _LANES) == 0

    def takes_int8(self, weight: Tensor, bias: Tensor | None) -> bool:
        """Whether `linear` takes an `Int8Matrix` of this weight."""
        return weight.shape[-1] % (GROUP // 2) == 0 and (bias is None or _can_read(bias, self.dtype))

    def takes_lora(self, lora: Lora) -> bool:
        down, up = lora.down, lora.up
        is_readable = _can_read(down, torch.float32) and _can_read(up, torch.float32)
        return is_readable and lora.magnitude is None and up.shape[1:] == down.shape[:1] and down.shape[1] % _LANES == 0

    def takes_layer(self, shape: LayerShape) -> bool:
        return shape.dtype is self.dtype and shape.key_dim == shape.value_dim and shape.key_dim % _LANES == 0

    def linear(
        self,
        x: Tensor,
        weight: Matrix,
        bias: Tensor | None,
        gate: Matrix | None = None,
        gate_bias: Tensor | None = None,
        lora: KernelLora | None = None,
        gate_lora: KernelLora | None = None,
    ) -> Tensor:
        """With a `gate` of the weight's shape, the result is multiplied by silu(x @ gate.T + gate_bias).

        A LoRA has its weight's shape, and is added in float32 before the result is rounded.
        """
        columns, depth = weight.shape
        *leading, width = x.shape
        dtype = weight.dtype if isinstance(weight, Tensor) else self.dtype
        if width != depth or x.dtype is not self.dtype or dtype is not self.dtype:
            raise ValueError(f"cannot multiply {x.dtype} of width {width} by {dtype} of width {depth}")
        addresses = *addresses_of(weight), _address(bias), *addresses_of(gate), _address(gate_bias)
        return self._multiply(x, x.new_empty(*leading, columns), addresses, lora, gate_lora)

    def add_lora_(self, out: Tensor, x: Tensor, lora: KernelLora) -> Tensor:
        """To what another matmul has made of `x`."""
        if (out.shape[-1], x.shape[-1]) != lora.shape or not out.dtype is x.dtype is self.dtype:
            raise ValueError(f"cannot multiply {x.dtype} of width {x.shape[-1]} by a LoRA of shape {lora.shape}")
        return self._multiply(x, out.contiguous(), (None,) * 6, lora, None)

    def _multiply(
        self,
        x: Tensor,
        out: Tensor,
        addresses: tuple[int | None, ...],
        lora: KernelLora | None,
        gate_lora: KernelLora | None,
    ) -> Tensor:
        x, depth = x.contiguous(), x.shape[-1]
        rows, ranks = (
            x.numel() // depth,
            (lora.padded_rank if lora else 0) + (gate_lora.padded_rank if gate_lora else 0),
        )
        low_rank = x.new_empty(rows * ranks, dtype=torch.float32) if ranks else None
        self._linear(
            *(x.data_ptr(), out.data_ptr(), rows, depth, out.shape[-1], *addresses),
            *(lora and ctypes.byref(lora), gate_lora and ctypes.byref(gate_lora), _address(low_rank)),
            torch.get_num_threads(),
        )
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, offset: float, epsilon: float, gate: Tensor | None = None) -> Tensor:
        """x: [..., len(weight)], of the kernels' dtype. With a `gate` like it, the result is times silu(gate)."""
        x, gate, width = x.contiguous(), None if gate is None else gate.contiguous(), x.shape[-1]
        out = torch.empty_like(x)
        self._rms_norm(
            *(x.data_ptr(), _address(gate), out.data_ptr(), x.numel() // width, width),
            *(weight.data_ptr(), offset, epsilon, torch.get_num_threads()),
        )
        return out

    def takes_experts(self, gate_up: Tensor, down: Tensor) -> bool:
        """gate_up: [experts, 2 * inner, width], with the gate's rows first; down: [experts, width, inner]"""
        is_pair = down.ndim == 3 and gate_up.shape == (len(down), 2 * down.shape[2], down.shape[1])
        return is_pair and self.takes(gate_up) and self.takes(down)

    def experts(self, x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        """The sum of each token's SiLU-gated experts. x: [tokens, width]; chosen, shares: [tokens, top_k]"""
        (count, width, inner), (tokens, top_k) = down.shape, chosen.shape
        if x.shape != (tokens, width) or shares.shape != chosen.shape or x.dtype is not self.dtype:
            raise ValueError(f"cannot send {x.dtype} of shape {tuple(x.shape)} to experts of width {width}")
        x, chosen, shares = x.contiguous(), chosen.long().contiguous(), shares.float().contiguous()
        out, scratch = torch.empty_like(x), x.new_empty(tokens * top_k * (width + inner))
        indices = chosen.new_empty(4 * tokens * top_k)
        self._experts(
            *(x.data_ptr(), chosen.data_ptr(), shares.data_ptr(), out.data_ptr(), tokens, top_k),
            *(*addresses_of(gate_up), *addresses_of(down), count, width, inner),
            *(scratch.data_ptr(), indices.data_ptr(), torch.get_num_threads()),
        )
        return out

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """x: [1, heads, tokens, dim]; cos, sin: [1, tokens, up to dim], contiguous. All are of the kernels' dtype."""
        _, heads, tokens, dim = x.shape
        if x.stride()[1:] != (dim, heads * dim, 1):
            x = x.transpose(1, 2).contiguous().transpose(1, 2)
        out = torch.empty_like(x)
        angles = cos.data_ptr(), sin.data_ptr(), cos.shape[2]
        self._rotate(x.data_ptr(), out.data_ptr(), tokens, heads, dim, *angles, torch.get_num_threads())
        return out

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: KVCache,
        layer: int,
        batch: BatchMetadata,
        plans: Plans,
        options: AttentionOptions,
    ) -> Tensor:
        """An `AttentionKernel`."""
        _, heads, tokens, dim = query.shape
        out = query.new_empty(1, tokens, heads, dim)
        scratch = query.new_empty(tokens * (3 + heads * (3 + dim)), dtype=torch.float32)  # as attention.c says
        self._attend(
            *(query.data_ptr(), *query.stride()[1:3], key.data_ptr(), *key.stride()[1:3]),
            *(value.data_ptr(), *value.stride()[1:3], out.data_ptr(), cache.addresses.data_ptr(), layer),
            *(batch.slots.data_ptr(), batch.positions.data_ptr(), batch.tiles.data_ptr(), batch.tables.data_ptr()),
            *(tokens, batch.tiles.shape[0] // 3, heads, key.shape[1], dim),
            *(*options.window, options.scale, options.softcap, _address(options.sinks)),
            *(scratch.data_ptr(), torch.get_num_threads()),
        )
        return out


def addresses_of(weight: Matrix | None) -> tuple[int | None, int | None]:
    """Of its values, and of their scales if it has any."""
    if isinstance(weight, Int8Matrix):
        return weight.values.data_ptr(), weight.scales.data_ptr()
    return _address(weight), None


def _can_read(tensor: Tensor, dtype: torch.dtype) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not tensor.is_mkldnn
    return is_plain and tensor.dtype is dtype and tensor.is_contiguous()


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()
