"""Gathers sharded tensors one at a time, with every rank taking part and none left waiting."""

import contextlib
import secrets
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from infer_engines import devices
from infer_engines.errors import WeightSyncError


class Ranks:
    """One pass over a source. Before each gather, and at the end, all ranks check that they are at the same place.

    A rank that has failed says so at the next check, where the others are waiting, and all of them raise.
    """

    def __init__(self) -> None:
        self._groups: list[Any] = []  # known from the first sharded tensor
        self._failure: str | None = None
        self._parted = False
        self._summoned = 0
        self.team: int | None = None  # once they have met: the same on all of them, and new for each pass

    @property
    def have_met(self) -> bool:
        return bool(self._groups)

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """A tensor that stays valid after the pass has moved on."""
        sharded: Any = tensor
        if is_dtensor(tensor):
            mesh = sharded.device_mesh
            self._meet(f"is gathering {name}", mesh.get_all_groups)
            gathered: Tensor = sharded.detach().to(mesh.device_type).full_tensor()  # it may be offloaded
            return gathered
        if _is_partitioned(tensor):
            from deepspeed.runtime.zero import GatheredParameters

            self._meet(f"is gathering {name}", lambda: [sharded.ds_process_group])
            with GatheredParameters([tensor]):
                return tensor.detach().clone()
        return tensor.detach().clone() if self._summoned else tensor.detach()

    @contextlib.contextmanager
    def visit(self, path: str, wrapped: nn.Module, plain: nn.Module) -> Iterator[None]:
        """Inside, the module's own tensors and its adapters' can be given to `whole`."""
        with contextlib.ExitStack() as stack:
            for unit in _around(wrapped, plain) if in_process_group() else ():
                if _is_fsdp2(unit):
                    unit.reshard()  # a forward pass can leave a copy in place, cast to a lower precision
                elif _is_closed_fsdp1(unit):
                    stack.enter_context(self._summon(path, unit))
            yield

    def any(self, module: nn.Module, flag: bool) -> bool:
        """Whether `flag` is true on any of the ranks that `module` is sharded over."""
        self._meet("is about to read the model", lambda: _groups_of(module))
        flags = torch.tensor(int(flag), device=self._device())
        for group in self._groups:
            distributed.all_reduce(flags, distributed.ReduceOp.MAX, group)
        return bool(flags)

    def fail(self, error: BaseException) -> None:
        self._failure = f"failed with {type(error).__name__}: {error}"

    def part(self, place: str) -> None:
        """The last check of the pass."""
        if self.have_met and not self._parted:
            self._meet(place, list)
            self._parted = True

    @contextlib.contextmanager
    def _summon(self, path: str, unit: Any) -> Iterator[None]:
        self._meet(f"is gathering {path or 'the root'}", lambda: [unit.process_group])
        with type(unit).summon_full_params(unit, recurse=False, writeback=False):
            self._summoned += 1
            try:
                yield
            finally:
                self._summoned -= 1

    def _meet(self, place: str, find_groups: Callable[[], list[Any]]) -> None:
        self._groups = self._groups or find_groups()
        said = self._failure or place
        self._parted = True  # stays so if the check raises
        if not self._all_say(said):
            others = [f"rank {rank} {theirs}" for rank, theirs in self._statements(said) if theirs != said]
            raise WeightSyncError(f"this rank {said}, but {next((s for s in others if 'failed' in s), others[0])}")
        if self._failure:
            raise WeightSyncError(f"every rank {said}")
        self._parted = False

    def _all_say(self, said: str) -> bool:
        code = zlib.crc32(said.encode(errors="replace"))
        extremes = torch.tensor([code, -code, secrets.randbits(62)], device=self._device())
        for group in self._groups:  # the dimensions of a mesh, one after another
            distributed.all_reduce(extremes, distributed.ReduceOp.MAX, group)
        *codes, drawn = extremes.tolist()
        self.team = self.team or drawn
        return codes == [code, -code]

    def _device(self) -> torch.device:
        return devices.resolve_device("cpu" if "gloo" in distributed.get_backend(self._groups[0]) else "auto")

    def _statements(self, said: str) -> list[tuple[int, str]]:
        known = [(distributed.get_rank(), said)]
        for group in self._groups:
            known = [statement for statements in all_gather(known, group) for statement in statements]
        return known


def all_gather(value: object, group: Any = None) -> list[Any]:
    """Each rank's value, in the order of the ranks."""
    values: list[Any] = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(values, value, group)
    return values


def in_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def has_other_ranks() -> bool:
    return in_process_group() and distributed.get_world_size() > 1


def is_dtensor(tensor: object) -> bool:
    return hasattr(tensor, "device_mesh")


def is_sharded(module: nn.Module) -> bool:
    return in_process_group() and (
        any(_is_fsdp2(part) or _is_a(part, "FullyShardedDataParallel") for part in module.modules())
        or any(is_dtensor(parameter) or hasattr(parameter, "ds_id") for parameter in module.parameters())
    )


def reshard(module: nn.Module) -> None:
    """Undo what a forward pass with no backward pass leaves behind under FSDP2."""
    parts: Any = module.modules()
    for part in filter(_is_fsdp2, parts):
        part.reshard()


def why_unreadable(tensor: Tensor) -> str | None:
    if is_dtensor(tensor) or _is_partitioned(tensor) or _is_a(tensor, "ShardedTensor"):
        return "still partitioned (pass the trainer's module, and we gather it)"
    if tensor.is_meta:
        return "on the meta device, with no values"
    return None


def _groups_of(module: Any) -> list[Any]:
    reshard(module)
    for part in module.modules():
        if _is_a(part, "FullyShardedDataParallel"):
            return [part.process_group]
    first = next(each for each in module.parameters() if is_dtensor(each) or hasattr(each, "ds_id"))
    return list(first.device_mesh.get_all_groups()) if is_dtensor(first) else [first.ds_process_group]


def _around(wrapped: nn.Module, plain: nn.Module) -> Iterator[Any]:
    """`plain`, its wrappers and their adapter layers, outermost first, but none of its children."""
    yield wrapped
    if wrapped is not plain:
        for child in wrapped.children():
            yield from _around(child, plain)


def _is_partitioned(tensor: Any) -> bool:
    return hasattr(tensor, "ds_status") and tensor.ds_status.name != "AVAILABLE"


def _is_fsdp2(module: object) -> bool:
    return _is_a(module, "FSDPModule")


def _is_closed_fsdp1(module: Any) -> bool:
    return _is_a(module, "FullyShardedDataParallel") and module.training_state.name != "SUMMON_FULL_PARAMS"


def _is_a(value: object, class_name: str) -> bool:
    """By name, because these classes are slow to import and move between releases."""
    return any(kind.__name__ == class_name for kind in type(value).__mro__)
