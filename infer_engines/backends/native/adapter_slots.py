"""Gives a few adapters graphs of their own. A graph reads fixed addresses, so an update is copied into a slot."""

from collections.abc import Callable, Iterator
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from infer_engines.backends.native.runner import Runner
from infer_engines.lora import Adapter, AdapterWeights

SLOTS = 4


class Slot:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.last_pass = 0
        self._copy: Adapter | None = None
        self._tensors: list[Tensor] = []

    def copy_of(self, adapter: Adapter) -> Adapter:
        """On the device. It is a new object after `invalidate`, but a tensor whose shape stays keeps its address."""
        if self._copy is None:
            older, self._tensors = iter(self._tensors), []

            def store(tensor: Tensor) -> Tensor:
                own = next(older, None)
                if own is None or (own.shape, own.dtype) != (tensor.shape, tensor.dtype):
                    own = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.runner.cache.device)
                self._tensors.append(own.copy_(tensor))
                return own

            weights = adapter.weights
            with torch.inference_mode():
                loras = {name: tuple(lora.map(store) for lora in each) for name, each in weights.loras.items()}
                replaced = {name: store(tensor) for name, tensor in weights.replaced.items()}
            self._copy = Adapter(AdapterWeights(loras, replaced))
        return self._copy

    def invalidate(self) -> None:
        self._copy = None

    def free(self) -> None:
        self._copy, self._tensors = None, []
        self.runner.release_weights()


class AdapterSlots:
    """A slot goes with its adapter. An adapter that has none runs on its own tensors, without graphs."""

    def __init__(self, new_runner: Callable[[], Runner], max_num_seqs: int) -> None:
        self._new_runner = new_runner
        self._most_passes = max_num_seqs  # of a step
        self._passes = 0
        self._slots: WeakKeyDictionary[Adapter, Slot] = WeakKeyDictionary()

    def __iter__(self) -> Iterator[tuple[Adapter, Slot]]:
        return iter(list(self._slots.items()))

    def get(self, adapter: Adapter) -> Slot | None:
        return self._slots.get(adapter)

    def note_pass(self, adapter: Adapter, *, may_assign: bool) -> None:
        """Takes no slot from an adapter that is running, or more adapters than slots would evict each other in turn."""
        self._passes += 1
        if slot := self._slots.get(adapter):
            slot.last_pass = self._passes
        elif may_assign and (len(self._slots) < SLOTS or any(map(self._is_idle, self._slots.values()))):
            self.assign(adapter)

    def assign(self, adapter: Adapter) -> None:
        """Its own slot, or a new one, or the least recently used. The slot is filled at its next use."""
        if (slot := self._slots.get(adapter)) is None:
            if len(held := list(self)) < SLOTS:
                slot = Slot(self._new_runner())
            else:
                evicted, slot = min(held, key=lambda pair: pair[1].last_pass)
                del self._slots[evicted]
            self._slots[adapter] = slot
        slot.invalidate()
        slot.last_pass = self._passes

    def _is_idle(self, slot: Slot) -> bool:
        return self._passes - slot.last_pass > self._most_passes
