"""A weight and its low-rank updates as plain tensors, free of the trainer that they came from."""

import itertools
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Lora:
    """Adds `scale * up @ down` to a weight. With a `magnitude` it is DoRA, which then rescales each output."""

    down: Tensor  # [rank, in], or [experts, rank, in]
    up: Tensor  # [out, rank], or [experts, out, rank]
    magnitude: Tensor | None  # [out]
    scale: float
    transposed: bool  # the weight is [in, out], as in an embedding or GPT-2

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the weight that it fits."""
        sides = (self.up.shape[-2], self.down.shape[-1])
        return (*self.up.shape[:-2], *(sides[::-1] if self.transposed else sides))

    def tensors(self) -> dict[str, Tensor]:
        dora = {} if self.magnitude is None else {"lora_magnitude_vector": self.magnitude}
        return {"lora_A": self.down, "lora_B": self.up, **dora}

    def map(self, convert: Callable[[Tensor], Tensor]) -> "Lora":
        magnitude = None if self.magnitude is None else convert(self.magnitude)
        return replace(self, down=convert(self.down), up=convert(self.up), magnitude=magnitude)

    def add_to_(self, weight: Tensor) -> Tensor:
        target = weight.mT if self.transposed else weight
        add = target.addmm_ if target.ndim == 2 else target.baddbmm_
        add(self.up.to(weight), self.down.to(weight), alpha=self.scale)
        return weight

    def output_scale(self, base: Tensor) -> Tensor | None:
        """DoRA's factor for each output, [out]."""
        if self.magnitude is None:
            return None
        norms: Tensor = self.add_to_(base.to(torch.float32, copy=True)).norm(dim=0 if self.transposed else 1)
        return self.magnitude.to(norms) / norms


@dataclass(frozen=True)
class Weight:
    name: str
    tensor: Tensor
    loras: tuple[Lora, ...] = ()
    adapted: bool = False  # `tensor` is no longer the base model's: an adapter replaces it, or is merged in

    def merged(self) -> "Weight":
        """In a new float32 tensor. Merging into the trainer's own and back would round its base away."""
        if not self.loras:
            return self
        with torch.no_grad(), torch.autocast(self.tensor.device.type, enabled=False):
            merged = self.tensor.to(torch.float32, copy=True)
            for lora in self.loras:
                lora.add_to_(merged)
                if (scale := lora.output_scale(self.tensor)) is not None:
                    merged *= scale if lora.transposed else scale[:, None]
        has_learnt = any(lora.down.any() and lora.up.any() for lora in self.loras)
        return Weight(self.name, merged, adapted=self.adapted or has_learnt)


@dataclass(frozen=True, eq=False)
class AdapterWeights:
    """All that an adapter changes, by the names of the base model's tensors."""

    loras: dict[str, tuple[Lora, ...]]
    replaced: dict[str, Tensor]  # trained whole, as with PEFT's `modules_to_save`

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
        adapted = base.adapted or name in self.replaced
        return Weight(name, self.replaced.get(name, base.tensor), self.loras.get(name, ()), adapted)

    def without(self, names: Container[str]) -> "AdapterWeights":
        loras = {name: loras for name, loras in self.loras.items() if name not in names}
        return AdapterWeights(loras, {name: tensor for name, tensor in self.replaced.items() if name not in names})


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
