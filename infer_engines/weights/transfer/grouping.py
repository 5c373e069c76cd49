"""Gathers tensors into the whole groups that another library's loader fuses."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping

from torch import Tensor

from infer_engines.errors import WeightSyncError
from infer_engines.lora import Weight
from infer_engines.weights.fingerprints import fingerprint
from infer_engines.weights.layout import Layout
from infer_engines.weights.transfer.writer import WeightWriter

BUCKET_BYTES = 256 << 20

Tensors = dict[str, Tensor]


def block_of(name: str) -> str:
    """Engines fuse the tensors of one attention or one MLP, and lose those of them that they are not sent."""
    parts = name.split(".")
    layer = next((position for position, part in enumerate(parts) if part.isdecimal()), None)
    return ".".join(parts[:-1] if layer is None else parts[: layer + 2])


def lacking_beside(names: Iterable[str], layout: Layout, group_of: Callable[[str], str] = block_of) -> list[str]:
    """The tensors that would have to go with these."""
    owners = {layout.specs[name].owner for name in names}
    groups = set(map(group_of, owners))
    return sorted({spec.owner for spec in layout.specs.values() if group_of(spec.owner) in groups} - owners)


def changed_blocks(
    weights: Iterable[Weight], layout: Layout, held: Mapping[str, int], fingerprints: dict[str, int]
) -> Iterator[Weight]:
    """Leaves out each block whose fingerprints are all among `held`, and notes every weight's in `fingerprints`."""
    unread = Counter(block_of(spec.owner) for spec in layout.specs.values())
    waiting: dict[str, list[Weight]] = {}
    changed = set()
    for weight in weights:
        spec = layout.specs[weight.name]
        block = block_of(spec.owner)
        fingerprints[weight.name] = hash((fingerprint(weight, spec.dtype), weight.adapted))
        waiting.setdefault(block, []).append(weight)
        unread[block] -= 1
        if block in changed or held.get(weight.name) != fingerprints[weight.name]:
            changed.add(block)
            yield from waiting.pop(block)
        elif not unread[block]:
            del waiting[block]


class GroupWriter(WeightWriter):
    """Sends buckets of whole groups, as a checkpoint stores them. No group is split, so a bucket may pass the limit.

    Each tensor is a copy in the engine's dtype, which a loader may hold on to.
    """

    def __init__(
        self, layout: Layout, group_of: Callable[[str], str] = block_of, bucket_bytes: int | None = None
    ) -> None:
        self.received: set[str] = set()  # by the name that owns each tensor
        self.unfinished: dict[str, Tensors] = {}  # the groups that a partial update leaves
        self.bytes = 0
        self._layout = layout
        self._group_of = group_of
        self._bucket_bytes = BUCKET_BYTES if bucket_bytes is None else bucket_bytes
        self._group_sizes = Counter(map(group_of, {spec.owner for spec in layout.specs.values()}))
        self._tied: dict[str, int] = {}
        self._bucket: Tensors = {}
        self._size = 0

    @abstractmethod
    def send(self, bucket: Tensors) -> None: ...

    def write(self, weight: Weight) -> None:
        spec = self._layout.specs[weight.name]
        tensor = weight.tensor.detach().to(spec.dtype, copy=True).contiguous()
        if spec.owner in self._layout.tied_owners and self._is_repeat(weight.name, spec.owner, tensor):
            return
        self.received.add(spec.owner)
        self.bytes += tensor.nbytes
        group = self._group_of(spec.owner)
        self.unfinished.setdefault(group, {})[spec.owner] = tensor
        if len(self.unfinished[group]) == self._group_sizes[group]:
            self._add(self.unfinished.pop(group))

    def flush(self, *, unfinished_too: bool = False) -> None:
        while unfinished_too and self.unfinished:
            self._add(self.unfinished.pop(next(iter(self.unfinished))))
        if self._bucket:
            bucket, self._bucket, self._size = self._bucket, {}, 0
            self.send(bucket)

    def _add(self, group: Tensors) -> None:
        self._bucket |= self._layout.conversions.as_saved(group)
        self._size += sum(tensor.nbytes for tensor in group.values())
        if self._size >= self._bucket_bytes:
            self.flush()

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
