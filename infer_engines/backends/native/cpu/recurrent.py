"""The C kernels of recurrent layers, as functions of tensors whose shapes `recurrent/substitutes.py` has checked."""

import torch
from torch import Tensor

from infer_engines.backends.native.cpu.kernels import Kernels


class RecurrentKernels:
    def __init__(self, kernels: Kernels) -> None:
        self._delta_rule = kernels.function("delta_rule", "ppppppp iiiiii i i")
        self._state_space_step = kernels.function("state_space_step", "pppppp iiiii i")
        self._convolve_token = kernels.function("convolve_token", "ppppp iii i i")

    def delta_rule_(self, state: Tensor, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        """A `DeltaRuleKernel`."""
        inputs = [each.float().contiguous() for each in (query, key, value, g, beta)]
        out = state.new_empty(value.shape)
        self._delta_rule(
            *(each.data_ptr() for each in (state, *inputs, out)),
            *(*value.shape[:3], *key.shape[2:], value.shape[3], g.ndim == 4, torch.get_num_threads()),
        )
        return out.to(query.dtype)

    def state_space_step_(self, state: Tensor, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        """A `StateSpaceKernel`."""
        inputs = [each.float().contiguous() for each in (x, decay, b, c)]
        out = state.new_empty(x.shape)
        batch, heads, dim, size = state.shape
        self._state_space_step(
            *(each.data_ptr() for each in (state, *inputs, out)),
            *(batch, heads, b.shape[1], dim, size, torch.get_num_threads()),
        )
        return out

    def convolve_token_(self, window: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        """A `ConvolutionKernel`."""
        x, weight, bias = x.contiguous(), weight.contiguous(), None if bias is None else bias.contiguous()
        out = x.new_empty(x.shape)
        self._convolve_token(
            *(None if each is None else each.data_ptr() for each in (window, x, weight, bias, out)),
            *(*window.shape, silu, torch.get_num_threads()),
        )
        return out
