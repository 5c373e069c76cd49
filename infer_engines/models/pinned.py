"""Page-locked host memory for sleeping weights, which a GPU reads and writes with no copy in between."""

from collections.abc import Iterable

import torch
from torch import Tensor

_SLAB_BYTES = 1 << 30
_ALIGNMENT = 256


class PinnedSlabs:
    """torch rounds each pinned allocation up to a power of two, so tensors share slabs of such sizes.

    When the tensors are gone, torch keeps the slabs locked and gives them to the next sleep.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        """For these tensors, which may come in any order."""
        self._bytes_to_come = sum(map(_size_of, tensors))
        self._rests: list[Tensor] = []  # of each slab
        self._can_pin = True

    def copy(self, tensor: Tensor) -> Tensor:
        place = self._take(_size_of(tensor)) if tensor.is_contiguous() else None
        if place is None:
            return tensor.to("cpu")
        return place[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)

    def _take(self, size: int) -> Tensor | None:
        if self._can_pin and all(len(rest) < size for rest in self._rests):
            wanted = max(size, min(self._bytes_to_come // 2, _SLAB_BYTES), 1)
            try:
                self._rests.append(_allocate(1 << (wanted - 1).bit_length()))
            except RuntimeError:  # the system locks no more
                self._can_pin = False
        self._bytes_to_come -= size
        for index, rest in enumerate(self._rests):
            if len(rest) >= size:
                self._rests[index] = rest[size:]
                return rest
        return None


def release_unused() -> None:
    """Gives the system the slabs that torch has kept."""
    if empty_cache := getattr(torch._C, "_host_emptyCache", None):  # noqa: SLF001
        empty_cache()


def _allocate(size: int) -> Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


def _size_of(tensor: Tensor) -> int:
    return tensor.nbytes + -tensor.nbytes % _ALIGNMENT
