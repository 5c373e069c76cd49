"""Checks a stream of tensors against what the engine holds, and renames it to match."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor

from infer_engines.backends.base import WeightSpec
from infer_engines.errors import WeightSyncError
from infer_engines.weights.modules import WRAPPER_NAMES, why_unreadable

_NAMES_SHOWN = 8
_WRAPPER_PARTS = {*WRAPPER_NAMES, "_fsdp_wrapped_module"}
_PEFT_PARTS = ("lora_", "base_layer", "modules_to_save")
_BARE_ADAPTER = "from a PEFT state_dict, which lacks the adapter's scaling: pass the PEFT model itself"


class Validator:
    """One pass over one source. After the first fault it yields nothing more, but reads on to name every fault."""

    def __init__(self, specs: Mapping[str, WeightSpec], *, partial: bool, scan_values: bool = True) -> None:
        self._specs = specs
        self._partial = partial
        self._scan_values = scan_values
        self._seen: set[str] = set()
        self._faults: defaultdict[str, list[str]] = defaultdict(list)
        self.accepted: set[str] = set()  # by the name that owns each tensor
        self.skipped: list[str] = []
        self.missing: list[str] = []

    def check(self, source: Iterable[object]) -> Iterator[tuple[str, Tensor]]:
        for item in source:
            match item:
                case (str(given_name), Tensor() as tensor):
                    name = self._canonical(given_name)
                case (str(given_name), other):
                    raise WeightSyncError(f"{given_name!r} is a {type(other).__name__}, not a tensor")
                case _:
                    raise WeightSyncError(f"a source yields (name, tensor) pairs, not a {type(item).__name__}")
            if name in self._specs and self._specs[name].derived:
                self.skipped.append(name)
            elif fault := self._fault(name, tensor):
                self._faults[fault].append(given_name)
            elif not self._faults:
                self.accepted.add(self._specs[name].owner)
                yield name, tensor
            self._seen.add(name)
        self._conclude()

    def _canonical(self, name: str) -> str:
        name = ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)
        while name not in self._specs and name.startswith("module."):
            name = name.removeprefix("module.")
        return name

    def _fault(self, name: str, tensor: Tensor) -> str | None:
        if (spec := self._specs.get(name)) is None:
            return (
                _BARE_ADAPTER
                if any(part.startswith(_PEFT_PARTS) for part in name.split("."))
                else "unknown to the engine"
            )
        if name in self._seen:
            return "given twice"
        if reason := why_unreadable(tensor):
            return reason
        if tuple(tensor.shape) != spec.shape:
            hint = "" if tensor.numel() else " (still partitioned? gather it first)"
            return f"of shape {tuple(tensor.shape)} where the engine has {spec.shape}{hint}"
        if tensor.dtype != spec.dtype and not (_is_plain_float(tensor.dtype) and _is_plain_float(spec.dtype)):
            return f"of dtype {tensor.dtype} where the engine has {spec.dtype}"
        if self._scan_values and _is_plain_float(spec.dtype) and not _stays_finite(tensor, spec.dtype):
            return f"with a NaN, an infinity or a value too large for {spec.dtype}"
        return None

    def _conclude(self) -> None:
        if not self._seen.difference(self.skipped):
            raise WeightSyncError("the source has no weights")
        covered = {self._specs[name].owner for name in self._seen if name in self._specs}
        self.missing = [name for name, spec in self._specs.items() if not spec.derived and spec.owner not in covered]
        if self.missing and not self._partial and _BARE_ADAPTER not in self._faults:
            self._faults["missing (partial=True allows that)"] = self.missing
        if self._faults:
            lines = [f"  {len(names)} {fault}: {_abridged(names)}" for fault, names in self._faults.items()]
            raise WeightSyncError("\n".join(["the update was refused for these tensors:", *lines]))


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1  # 8-bit floats mean nothing without their scales


def _stays_finite(tensor: Tensor, dtype: torch.dtype) -> bool:
    # The extremes carry any NaN, and need no temporary of the tensor's size.
    return not tensor.numel() or bool(torch.stack(tensor.detach().aminmax()).to(dtype).isfinite().all())


def _abridged(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + (", ..." if len(names) > _NAMES_SHOWN else "")
