"""Turns the front's stream of tensors into what another library's loader takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor

from infer_engines.errors import WeightSyncError
from infer_engines.weights.fingerprints import fingerprint
from infer_engines.weights.layout import Layout
from infer_engines.weights.lora import Weight

BUCKET_BYTES = 256 << 20

Tensors = dict[str, Tensor]


def block_of(name: str) -> str:
    """Engines fuse the tensors of one attention or one MLP, and lose those of them that they are not sent."""
    parts = name.split(".")
    layer = next((position for position, part in enumerate(parts) if part.isdecimal()), None)
    return ".".join(parts[:-1] if layer is None else parts[: layer + 2])


class Regrouping:
    """One update, as whole groups of tensors. Each is a copy in the engine's dtype, which a loader may hold on to."""

    def __init__(self, layout: Layout, group_of: Callable[[str], str] = block_of) -> None:
        self._layout = layout
        self._group_of = group_of
        self._members: dict[str, set[str]] = {}
        for name, spec in layout.specs.items():
            if spec.owner == name:
                self._members.setdefault(group_of(name), set()).add(name)
        self._tied: dict[str, int] = {}
        self.unfinished: dict[str, Tensors] = {}  # what a partial update leaves
        self.bytes = 0

    def whole_groups(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[Tensors]:
        for name, tensor in weights:
            spec = self._layout.specs[name]
            tensor = tensor.detach().to(spec.dtype, copy=True).contiguous()
            if spec.owner in self._layout.tied_owners and self._is_repeat(name, spec.owner, tensor):
                continue
            self.bytes += tensor.nbytes
            group = self._group_of(spec.owner)
            self.unfinished.setdefault(group, {})[spec.owner] = tensor
            if len(self.unfinished[group]) == len(self._members[group]):
                yield self.unfinished.pop(group)

    def lacking(self, sent: Iterable[str]) -> list[str]:
        """The tensors that would have to go with these."""
        owners = {self._layout.specs[name].owner for name in sent}
        return sorted({name for owner in owners for name in self._members[self._group_of(owner)]} - owners)

    def _is_repeat(self, name: str, owner: str, tensor: Tensor) -> bool:
        mark = fingerprint(Weight(name, tensor), tensor.dtype)
        is_repeat = owner in self._tied
        if self._tied.setdefault(owner, mark) != mark:
            tied = [other for other, spec in self._layout.specs.items() if spec.owner == owner]
            raise WeightSyncError(
                f"{' and '.join(tied)} are one tensor in this engine, and differ in the source, as when LoRA trains "
                "only one of them: load the engine from a checkpoint with tie_word_embeddings=False"
            )
        return is_repeat


def buckets(groups: Iterable[Mapping[str, Tensor]], limit: int = BUCKET_BYTES) -> Iterator[Tensors]:
    """No group is split, so a bucket may pass the limit by one."""
    bucket: Tensors = {}
    size = 0
    for group in groups:
        bucket |= group
        size += sum(tensor.nbytes for tensor in group.values())
        if size >= limit:
            yield bucket
            bucket, size = {}, 0
    if bucket:
        yield bucket
