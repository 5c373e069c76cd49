"""Whether fused kernels give what plain PyTorch does on a CPU. In 16 bits, the logits would hide a small fault."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from infer_engines.backends.native import scheduler
from infer_engines.backends.native.attention.interface import AttentionKernel
from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.attention.rotation import rotate_halves
from infer_engines.backends.native.fusions.forms import ACTIVATIONS, NormForm, gated_experts
from infer_engines.backends.native.fusions.modules import KernelSet
from infer_engines.backends.native.runner import Runner
from infer_engines.backends.native.startup.self_test import small_cache
from infer_engines.backends.native.startup.verdicts import MismatchError
from infer_engines.backends.native.window import FULL

_TOKENS, _WIDTH = 11, 80  # which fill no tile exactly
_ROUTED_TOKENS = 70  # more than a tile, for the expert that gets them all


class FusionChecks:
    """Each raises `MismatchError`."""

    def __init__(self, kernels: KernelSet, device: torch.device) -> None:
        self._kernels = kernels
        self._device = device
        self._generator = torch.Generator().manual_seed(0)

    def compare_norms(self) -> None:
        x, gate, weight = self._random(_TOKENS, _WIDTH), self._random(_TOKENS, _WIDTH), self._random(_WIDTH)
        for form, gates in (NormForm(1.0, 0.5), []), (NormForm(0.0, 1e-6, is_gated=True, rounds_early=True), [gate]):
            found = self._kernels.rms_norm(x.to(self._device), weight.to(self._device), form, *self._sent(gates))
            self._compare("norm", found, form.compute(x, weight, *gates))

    def compare_activations(self) -> None:
        x, same = self._random(_TOKENS, _WIDTH), nn.Identity()
        for name, activation in ACTIVATIONS.items():
            if mlp := self._kernels.gated_mlp(name, torch.neg, same, same, own=same):
                self._compare("gated activation", mlp(x.to(self._device)), activation(-x) * x)

    def compare_experts(self) -> None:
        x, shares = self._random(_ROUTED_TOKENS, _WIDTH), self._random(_ROUTED_TOKENS, 2).softmax(1)
        chosen = torch.tensor([[3, 0], [2, 3]] * (_ROUTED_TOKENS // 2), device="cpu")  # and one gets none
        gate_up, down = self._random(4, 64, _WIDTH) / 8, self._random(4, _WIDTH, 32) / 8
        found = self._kernels.experts(*self._sent([x, chosen, shares, gate_up, down]))
        expected = gated_experts(x.double(), chosen, shares, gate_up.double(), down.double())
        self._compare("mixture of experts", found, expected)

    def compare_rotary(self, attention: AttentionKernel, shape: LayerShape) -> None:
        """Through the attention kernel, which may be the one that rotates."""
        shape, tokens = replace(shape, window=FULL), 5
        query, key = (self._random(1, heads, tokens, shape.key_dim) for heads in (shape.heads, shape.kv_heads))
        value = self._random(1, shape.kv_heads, tokens, shape.value_dim).to(self._device)
        cos, sin = self._random(2, 1, tokens, shape.key_dim // 2 * 2).sin()
        options = {"softcap": shape.softcap, "s_aux": value.new_zeros(shape.heads) if shape.has_sinks else None}

        def attend(query: Tensor, key: Tensor) -> Tensor:
            runner = Runner(small_cache([shape], None, self._device), attention)
            spans = [scheduler.Span(scheduler.Sequence([0] * tokens, 0, blocks=[1]), 0, tokens, tokens, [])]
            return runner.attention(spans, runner.packer.pack(spans)).attend(nn.Identity(), query, key, value, options)

        found = attend(*self._kernels.rotate(*self._sent([query, key, cos, sin])))
        expected = attend(*self._sent([rotate_halves(each, cos, sin) for each in (query, key)]))
        self._compare("rotary embedding", found, expected)

    def _compare(self, what: str, found: Tensor, expected: Tensor) -> None:
        found, expected = found.cpu().double(), expected.cpu().double()
        gaps = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        if not gaps.max() < max(4 * torch.finfo(self._kernels.dtype).eps, 1e-4):
            raise MismatchError(f"its {what} differs from plain PyTorch's")

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu").to(self._kernels.dtype)

    def _sent(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [tensor.to(self._device) for tensor in tensors]
