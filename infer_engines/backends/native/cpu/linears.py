"""Gives each linear layer of a model on a CPU the fastest matmul for the number of rows at hand."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from infer_engines.backends.native.cpu import matmuls
from infer_engines.backends.native.cpu.kernels import KernelLora, Kernels, Matrix
from infer_engines.backends.native.cpu.matmuls import PACKED, ROW_LIMITS, ROWS, Matmul
from infer_engines.backends.native.runner import inference_on
from infer_engines.models.local import LocalModel
from infer_engines.models.lora_forward import LoraForward, lora_forward_of

KERNEL = "kernel"

# A matmul must be this much faster to displace an earlier one, so that noise decides nothing. Packing costs memory too.
_MARGIN = 1.15
_MIN_TUNED_SIZE = 1 << 17  # elements of a weight. Below that, the call costs more than the arithmetic
# The head's rounding goes straight into the logprobs, and grows with the logits. With some as large as GPT-2's, only
# the trainer's own kernel stays within 1e-4 of the trainer.
_LARGE_LOGIT = 50


class Linears:
    """`packs` is True to pack the weights, and None to pack them if that is faster.

    If they must be `invariant`, the kernel takes every layer that it can, whatever the number of rows.
    """

    def __init__(
        self, model: LocalModel, kernels: Kernels | None, *, packs: bool | None, invariant: bool = False
    ) -> None:
        self._model = model
        self._kernels = kernels
        self._matmuls: dict[str, Matmul] = {KERNEL: kernels.linear} if kernels else {}
        self._matmuls |= {"torch": functional.linear, "transposed": matmuls.transposed}
        if matmuls.can_pack_weights(model.device, model.dtype):
            self._matmuls |= {"oneDNN": matmuls.onednn, **({} if packs is False else {PACKED: matmuls.onednn})}
        view = model.view()
        self._takes_head = invariant or _head_is_safe(view)
        untimed = [[KERNEL, "torch"]] * len(ROWS)
        self._rankings = untimed if invariant else self._rank(self._layers(view), must_pack=bool(packs))
        self._packed: dict[Tensor, Tensor] = {}  # by the parameter that each was made from

    def pack(self) -> None:
        """The packed copies do not follow the parameters: `drop` and pack again after each update."""
        for layer in self._layers(self._model.view()) if PACKED in self._matmuls else ():
            if PACKED in self._choices(layer, can_pack=True):
                weight = layer.weight.detach()
                self._packed[layer.weight] = matmuls.pack_weight(
                    weight.T.contiguous() if type(layer) is Conv1D else weight
                )

    def drop(self) -> bool:
        """Whether there were any."""
        had_some, self._packed = bool(self._packed), {}
        return had_some

    def use_in_(self, view: Any) -> None:
        for layer in self._layers(view):
            packed = self._packed.get(layer.weight)
            names = self._choices(layer, can_pack=packed is not None)
            weight = layer.weight.T if type(layer) is Conv1D else layer.weight
            chosen = [(self._matmuls[name], packed if name == PACKED else weight) for name in names]
            use_matmul_(layer, FastLinear(names, chosen, layer.bias), self._kernels)

    def _choices(self, layer: Any, *, can_pack: bool) -> list[str]:
        """The best matmul that can take this layer, for each of `ROWS`."""
        unfit = set() if can_pack else {PACKED}
        if type(layer) is Conv1D or not layer.weight.is_contiguous():
            unfit |= {KERNEL, "oneDNN"}
        elif not (self._kernels and self._kernels.takes(layer.weight, layer.bias)):
            unfit.add(KERNEL)
        return [next(name for name in ranking if name not in unfit) for ranking in self._rankings]

    def _rank(self, layers: Sequence[Any], *, must_pack: bool) -> list[list[str]]:
        shapes = Counter(layer.weight.shape[:: -1 if type(layer) is Conv1D else 1] for layer in layers)
        repeated = [shape for shape, count in shapes.items() if count > 1]  # which leaves out the head
        shape = max(repeated, key=lambda shape: (shape.numel() * shapes[shape], shape), default=torch.Size([1, 1]))
        if shape.numel() < _MIN_TUNED_SIZE:
            timings = {name: [1.0] * len(ROWS) for name in self._matmuls}
        else:  # the kernel needs whole vectors
            timings = matmuls.timings_of(
                self._matmuls, torch.Size([shape[0], -(-shape[1] // 32) * 32]), self._model.dtype
            )
        rankings = [_ranked({name: times[index] for name, times in timings.items()}) for index in range(len(ROWS))]
        return [[PACKED, *ranking] for ranking in rankings] if must_pack else rankings

    def _layers(self, view: Any) -> list[Any]:
        head = view.get_output_embeddings()
        left_out = set() if self._takes_head or head is None else set(head.modules())
        return [layer for layer in linear_layers(view, self._model.dtype) if layer not in left_out]


@dataclass(eq=False, slots=True)
class FastLinear:
    names: list[str]  # for each of `ROWS`
    matmuls: list[tuple[Matmul, Any]]  # with the form of the weight that each takes
    bias: Tensor | None

    @classmethod
    def always(cls, kernel: Callable[..., Tensor], weight: Matrix, bias: Tensor | None) -> "FastLinear":
        return cls([KERNEL] * len(ROWS), [(kernel, weight)] * len(ROWS), bias)

    @property
    def kernel_weight(self) -> Matrix | None:
        return self.matmuls[self.names.index(KERNEL)][1] if KERNEL in self.names else None

    def __call__(self, x: Tensor) -> Tensor:
        matmul, weight = self.matmuls[size_class(x)]
        return matmul(x, weight, self.bias)


@dataclass(eq=False)
class FastLoraLinear(LoraForward):
    base: FastLinear
    kernels: Kernels
    lora: KernelLora

    def __call__(self, x: Tensor, *arguments: Any, **options: Any) -> Tensor:
        base, index = self.base, size_class(x)
        matmul, weight = base.matmuls[index]
        if base.names[index] == KERNEL:
            return self.kernels.linear(x, weight, base.bias, lora=self.lora)
        return self.kernels.add_lora_(matmul(x, weight, base.bias), x, self.lora)


def linear_layers(view: Any, dtype: torch.dtype) -> list[Any]:
    # PEFT's `target_parameters` swaps a layer's weight during each call, which a `FastLinear` would not see.
    swapped = {module.base_layer for module in view.modules() if hasattr(module, "parameter_name")}
    return [
        module
        for module in view.modules()
        if type(module) in (nn.Linear, Conv1D)
        and type(module.weight) is nn.Parameter
        and module.weight.dtype is dtype
        and module not in swapped
    ]


def use_matmul_(layer: Any, fast: FastLinear, kernels: Kernels | None) -> None:
    """The layer keeps its LoRAs."""
    forward: Callable[..., Tensor] = fast
    if adapted := lora_forward_of(layer):
        parts, (lora, *others) = (adapted.layer, fast, adapted.loras, adapted.output_scales), adapted.loras
        shape = layer.weight.shape[:: -1 if type(layer) is Conv1D else 1]
        if kernels and not others and kernels.takes_lora(lora) and (operand := KernelLora(lora)).shape == shape:
            forward = FastLoraLinear(*parts, kernels, operand)
        else:
            forward = LoraForward(*parts)
    vars(layer)["forward"] = forward


def base_and_lora(layer: Any) -> tuple[object, KernelLora | None]:
    forward = layer.forward
    return (forward.base, forward.lora) if isinstance(forward, FastLoraLinear) else (forward, None)


def size_class(x: Tensor) -> int:
    return bisect_left(ROW_LIMITS, x.numel() // x.shape[-1])


def unpacked(view: Any, name: str) -> Tensor | None:
    """The values that a layer really computes with, if this tensor has a packed copy."""
    path, _, leaf = name.rpartition(".")
    layer = view.get_submodule(path)
    fast = adapted.base if (adapted := lora_forward_of(layer)) else layer.forward
    if leaf != "weight" or not isinstance(fast, FastLinear) or PACKED not in fast.names:
        return None
    weight: Tensor = fast.matmuls[fast.names.index(PACKED)][1].to_dense()
    return weight.T if type(layer) is Conv1D else weight


def _ranked(seconds: dict[str, float]) -> list[str]:
    ranking = []
    while seconds:
        fastest = min(seconds.values())
        ranking.append(next(name for name, time in seconds.items() if time <= fastest * _MARGIN))
        del seconds[ranking[-1]]
    return ranking


def _head_is_safe(view: Any) -> bool:
    if (head := view.get_output_embeddings()) is None or head.weight.dtype != torch.float32:
        return True
    largest = []
    head.register_forward_hook(lambda layer, inputs, logits: largest.append(logits.abs().max().item()))
    input_ids = torch.arange(min(len(head.weight), 8))[None]
    with inference_on(input_ids.device):
        view(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False)
    return all(logit < _LARGE_LOGIT for logit in largest)
