"""Runs the usual decoder layer in two calls of C, around its attention."""

import copy
import ctypes
from typing import Any

import torch
from torch import Tensor

from infer_engines.backends.native.attention.interface import PagedAttention
from infer_engines.backends.native.cpu.kernels import KernelLora, Kernels, addresses_of
from infer_engines.backends.native.cpu.linears import KERNEL, FastLinear, base_and_lora, size_class
from infer_engines.backends.native.fusions.decoder_layer import NORMS, UNREAD, DecoderLayerForm


class _Norm(ctypes.Structure):
    _fields_ = (("weight", ctypes.c_void_p), ("offset", ctypes.c_float), ("epsilon", ctypes.c_float))


class _Linear(ctypes.Structure):
    _fields_ = (
        *(("weight", ctypes.c_void_p), ("scales", ctypes.c_void_p), ("bias", ctypes.c_void_p)),
        *(("columns", ctypes.c_int64), ("lora", ctypes.POINTER(KernelLora)), ("low_rank", ctypes.c_void_p)),
    )


class _DecoderLayer(ctypes.Structure):
    _fields_ = (("norms", _Norm * 4), ("linears", _Linear * 7), ("head_dim", ctypes.c_int64))


class FusedDecoderLayer:
    """A `forward`. It leaves to the layer's own any call that the test of its form did not cover."""

    def __init__(self, kernels: Kernels, layer: Any, form: DecoderLayerForm) -> None:
        self._own = copy.copy(layer).forward  # of a copy, since a cycle would keep the weights after they are dropped
        self._attention, self._form, self._dtype = layer.self_attn, form, kernels.dtype
        self._before = kernels.function("before_attention", "ppppp i pp i")
        self._after = kernels.function("after_attention", "pppp i pp i")
        self._tensors = [tensor.detach() for tensor in layer.parameters()]  # which keeps their memory
        self._layer = _DecoderLayer(head_dim=form.head_dim)
        self._ranks = 0
        for name, norm in form.norms.items():
            weight = layer.get_submodule(name).weight
            self._layer.norms[NORMS.index(name)] = _Norm(weight.data_ptr(), norm.offset, norm.epsilon)
        choices = []
        for index, linear in enumerate(map(layer.get_submodule, form.linears)):
            (base, lora), bias = base_and_lora(linear), None if linear.bias is None else linear.bias.data_ptr()
            assert isinstance(base, FastLinear)
            choices.append(base.names)
            self._ranks = max(self._ranks, 2 * lora.padded_rank if lora else 0)
            operands = *addresses_of(base.kernel_weight), bias, len(linear.weight), lora and ctypes.pointer(lora)
            self._layer.linears[index] = _Linear(*operands)
        self._fuses = [set(names) == {KERNEL} for names in zip(*choices, strict=True)]  # for each size class
        self._queries, self._keys, _, self._width, inner, *_ = (each.columns for each in self._layer.linears)
        self._scratch_width = self._width + max(self._queries, inner)

    @staticmethod
    def takes(kernels: Kernels, layer: Any, form: DecoderLayerForm) -> bool:
        linears = [*map(layer.get_submodule, form.linears)]
        queries, keys, _, width, inner, *_ = (len(linear.weight) for linear in linears)
        shapes = [(queries, width), *[(keys, width)] * 2, (width, queries), *[(inner, width)] * 2, (width, inner)]
        return (
            [linear.weight.shape for linear in linears] == shapes
            and all(isinstance(base_and_lora(linear)[0], FastLinear) for linear in linears)
            and all(kernels.takes(layer.get_submodule(name).weight) for name in form.norms)
            and all(len(layer.get_submodule(name).weight) == width for name in NORMS[:2])
        )

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if len(inputs) != 1 or not self._covers(inputs[0], **options):
            return self._own(*inputs, **options)
        return self._forward(inputs[0], options["position_embeddings"], options["paged_attention"])

    def _forward(self, x: Tensor, angles: tuple[Tensor, Tensor], attention: PagedAttention) -> Tensor:
        (cos, sin), dim = angles, self._form.head_dim
        tokens, layer, threads = x.shape[1], ctypes.byref(self._layer), torch.get_num_threads()
        heads = x.new_empty(tokens * (self._queries + 2 * self._keys))
        scratch = x.new_empty(tokens, self._scratch_width)
        low_rank = x.new_empty(tokens, self._ranks, dtype=torch.float32) if self._ranks else None
        shared = tokens, scratch.data_ptr(), None if low_rank is None else low_rank.data_ptr(), threads
        self._before(layer, x.data_ptr(), cos.data_ptr(), sin.data_ptr(), heads.data_ptr(), *shared)

        def part(width: int, start: int) -> Tensor:
            return heads.as_strided((1, width // dim, tokens, dim), (0, dim, width, 1), tokens * start)

        query, key = part(self._queries, 0), part(self._keys, self._queries)
        value = part(self._keys, self._queries + self._keys)
        attended = attention.attend(self._attention, query, key, value, self._form.options)
        attended, out = attended.contiguous(), torch.empty_like(x)
        self._after(layer, x.data_ptr(), attended.data_ptr(), out.data_ptr(), *shared)
        return out

    def _covers(self, x: Tensor, position_embeddings: Any = None, paged_attention: Any = None, **others: Any) -> bool:
        if paged_attention is None or type(position_embeddings) is not tuple or len(position_embeddings) != 2:
            return False
        (cos, sin), tokens = position_embeddings, x.shape[1]
        return (
            all(value is None or value is False or name in UNREAD for name, value in others.items())
            and x.shape == (1, tokens, self._width)
            and cos.shape == sin.shape == (1, tokens, self._form.head_dim)
            and x.dtype is cos.dtype is sin.dtype is self._dtype
            and x.is_contiguous()
            and cos.is_contiguous()
            and sin.is_contiguous()
            and self._fuses[size_class(x)]
        )
