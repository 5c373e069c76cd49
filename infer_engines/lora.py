"""A weight and its low-rank updates as plain tensors, free of the trainer that they came from."""

import itertools
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

_ROW = re.compile(r"(.+)\[(\d+)\]")


@dataclass(frozen=True)
class Lora:
    """Adds `scale * up @ down` to a weight. With a `magnitude` it is DoRA, which then rescales each output."""

    down: Tensor  # [rank, in], or [experts, rank, in]
    up: Tensor  # [out, rank], or [experts, out, rank]
    magnitude: Tensor | None  # [out]
    scale: float
    transposed: bool  # the weight is [in, out], as in an embedding or GPT-2

    @classmethod
    def of_bias(cls, bias: Tensor, scale: float) -> "Lora":
        """PEFT's `lora_bias`, which adds `scale * bias` to a layer's bias. It takes no input, so `down` is [1, 0]."""
        return cls(bias.new_empty(1, 0), bias[:, None], None, scale, transposed=False)

    @property
    def is_bias(self) -> bool:
        return not self.down.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight that it fits."""
        if self.is_bias:
            return (len(self.up),)
        sides = (self.up.shape[-2], self.down.shape[-1])
        return (*self.up.shape[:-2], *(sides[::-1] if self.transposed else sides))

    def tensors(self) -> dict[str, Tensor]:
        dora = {} if self.magnitude is None else {"lora_magnitude_vector": self.magnitude}
        return {"lora_A": self.down, "lora_B": self.up, **dora}

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Lora":
        magnitude = None if self.magnitude is None else convert(self.magnitude)
        return replace(self, down=convert(self.down), up=convert(self.up), magnitude=magnitude)

    def add_to_(self, weight: Tensor) -> Tensor:
        if self.is_bias:
            return weight.add_(self.up[:, 0].to(weight), alpha=self.scale)
        target = self.matrix_of(weight)
        add = target.addmm_ if target.ndim == 2 else target.baddbmm_
        add(self.up.to(weight), self.down.to(weight), alpha=self.scale)
        return weight

    def matrix_of(self, weight: Tensor) -> Tensor:
        """A view, [out, in] or [experts, out, in]. A convolution's inputs are its channels times its kernel."""
        if weight.ndim > self.up.ndim:
            return weight.view(len(weight), -1)
        return weight.mT if self.transposed else weight

    def output_scale(self, base: Tensor) -> Tensor | None:
        """DoRA's factor for each output, [out]."""
        if self.magnitude is None:
            return None
        norms: Tensor = self.matrix_of(self.add_to_(_float_copy(base))).norm(dim=1)
        return self.magnitude.to(norms) / norms


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: Tensor
    loras: tuple[Lora, ...] = ()
    adapted: bool = False  # `tensor` is no longer the base model's: an adapter replaces it, or is merged in
    optional: bool = False  # it stands in for a tensor that the source lacks, so a partial update leaves it out

    def merged(self) -> "Weight":
        """In a new float32 tensor. Merging into the trainer's own and back would round its base away."""
        if not self.loras:
            return self
        with torch.no_grad(), torch.autocast(self.tensor.device.type, enabled=False):
            merged = _float_copy(self.tensor)
            for lora in self.loras:
                lora.add_to_(merged)
                if (scale := lora.output_scale(self.tensor)) is not None:
                    lora.matrix_of(merged).mul_(scale[:, None])
        has_learnt = any((lora.is_bias or lora.down.any()) and lora.up.any() for lora in self.loras)
        return Weight(self.name, merged, adapted=self.adapted or has_learnt)


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """All that an adapter changes, by the names of the base model's tensors."""

    loras: dict[str, tuple[Lora, ...]]
    replaced: dict[str, Tensor]  # trained whole, as `modules_to_save` are. A trainable token's row is `name[id]`

    @cached_property
    def rows(self) -> dict[str, dict[int, Tensor]]:
        """The rows in `replaced`, by their tensor's name and their index."""
        rows: dict[str, dict[int, Tensor]] = {}
        for key, tensor in self.replaced.items():
            name, index = split_row(key)
            if index is not None:
                rows.setdefault(name, {})[index] = tensor
        return rows

    @property
    def targets(self) -> list[str]:
        """The names of the tensors that it changes."""
        return list(dict.fromkeys([*self.loras, *(split_row(key)[0] for key in self.replaced)]))

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        yield from self.replaced.items()
        for name, loras in self.loras.items():
            for lora in loras:
                yield from ((f"{name}.{part}", tensor) for part, tensor in lora.tensors().items())

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for _, tensor in self.tensors())

    def on(self, base: Weight) -> Weight:
        name = base.name
        tensor, adapted = self.replaced.get(name, base.tensor), base.adapted or name in self.replaced
        if rows := self.rows.get(name):
            tensor, untrained = with_rows(tensor, rows), tensor
            adapted = adapted or not torch.equal(tensor[[*rows]], untrained[[*rows]])
        return Weight(name, tensor, self.loras.get(name, ()), adapted)

    def without(self, names: Container[str]) -> "AdapterWeights":
        loras = {name: loras for name, loras in self.loras.items() if name not in names}
        replaced = {key: tensor for key, tensor in self.replaced.items() if split_row(key)[0] not in names}
        return AdapterWeights(loras, replaced)

    def renamed(self, rename: Callable[[str], str]) -> "AdapterWeights":
        loras = {rename(name): loras for name, loras in self.loras.items()}
        return AdapterWeights(loras, {rename(key): tensor for key, tensor in self.replaced.items()})


@dataclass(frozen=True)
class LoraUpdate:
    """A LoRA that is kept apart from the weights that come with it, and that plain requests then use."""

    adapter: AdapterWeights
    base: dict[str, int] = field(default_factory=dict)  # those weights' fingerprints, filled in as they are read


@dataclass(eq=False)
class Adapter:
    """The engine owns it, in host memory. An update replaces `weights`, then calls `Backend.refresh` with it."""

    weights: AdapterWeights
    id: int = field(default_factory=itertools.count(1).__next__, init=False)


BASE = Adapter(AdapterWeights({}, {}))  # for a request that must not get the default adapter


def row_key(name: str, index: int) -> str:
    return f"{name}[{index}]"


def split_row(key: str) -> tuple[str, int | None]:
    """A key of `AdapterWeights.replaced`, as its tensor's name and the row, if it is only one."""
    return (match[1], int(match[2])) if (match := _ROW.fullmatch(key)) else (key, None)


def with_rows(tensor: Tensor, rows: dict[int, Tensor]) -> Tensor:
    """A copy. As in PEFT's forward pass, the rows take the tensor's dtype."""
    index = torch.tensor([*rows], device=tensor.device)
    return tensor.detach().index_copy(0, index, torch.stack([*rows.values()]).detach().to(tensor))


def _float_copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
