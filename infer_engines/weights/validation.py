"""Checks a source against what the engine holds."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from infer_engines.errors import WeightSyncError
from infer_engines.lora import AdapterWeights, Lora, Weight, split_row
from infer_engines.weights.layout import Layout, WeightSpec
from infer_engines.weights.merging import Merger, check_layer_targets
from infer_engines.weights.names import Faults
from infer_engines.weights.sharding import why_unreadable

_UNKNOWN = "unknown to the engine"
_PEFT_PARTS = ("lora_", "base_layer", "modules_to_save")
_BARE_ADAPTER = (
    "from a PEFT state_dict, which lacks the adapter's scaling (pass the PEFT model itself, or its saved folder)"
)
_CHANGES_THE_OUTPUT = re.compile(
    r"rope|rotary|window|_eps|epsilon|_act(ivation)?$|activation_f|softcap|_heads$|per_tok|norm_topk|scal(ar|ing)"
    r"|multiplier|layer_types|^vocab_size$|^num_hidden_layers$|^n_layer$"
    r"|attention_chunk|attn_scale|floor_scale|temperature_tuning|index_topk|indexer_|compress_r|time_step_limit"
    r"|swiglu_limit|^n_group$|^topk_group$"
)


class Validator:
    """One pass over one source. After the first fault it yields nothing more, but reads on to name every fault."""

    def __init__(
        self,
        layout: Layout,
        *,
        partial: bool,
        why_merged: str | None = None,
        scan_values: bool = True,
        is_lazy: bool = False,
        unchanged: Collection[str] = (),  # names that the source may leave out, read at its end
    ) -> None:
        self.layout = layout
        self.partial = partial
        self.merger = Merger(layout, why_merged)
        self._unchanged = unchanged
        self._scan_values = scan_values
        self._seen: set[str] = set()
        # The first tensor of each tied group. A lazy source could fill the same memory with other values.
        self._tied: dict[str, Tensor | None] = {} if is_lazy else dict.fromkeys(layout.tied_owners)
        self.faults = Faults()
        self.accepted: set[str] = set()  # by the name that owns each tensor
        self.repeated: list[str] = []  # tied in the source too, so not yielded again
        self.skipped: list[str] = []
        self.missing: list[str] = []

    def check(self, weights: Iterable[Weight]) -> Iterator[Weight]:
        """Yields each weight with its LoRA merged in."""
        for weight in weights:
            name = weight.name
            if weight.optional and self.partial:
                continue
            if self.layout.is_unneeded(name):
                self.skipped.append(name)
                continue
            spec = self.layout.specs.get(name)
            fault = "given twice" if name in self._seen else _misfit(name, weight.tensor, spec)
            self._seen.add(name)
            if spec is not None and not fault:
                weight = self.merger.merge(weight)
                if spec.owner in self._tied and not weight.adapted:
                    if same_memory(self._tied[spec.owner], weight.tensor):
                        self.repeated.append(name)
                        continue
                    self._tied[spec.owner] = weight.tensor
                fault = _bad_value(weight.tensor, spec.dtype) if self._scan_values else None
            if fault:
                self.faults.add(fault, name)
            elif not self.faults:
                self.accepted.add(self.layout.specs[name].owner)
                yield weight
        self._conclude()

    def _conclude(self) -> None:
        self._seen.update(self._unchanged)
        if not self._seen and not self.faults:
            raise WeightSyncError("the source has no weights")
        specs = self.layout.specs
        covered = {specs[name].owner for name in self._seen if name in specs}
        self.missing = [name for name, spec in specs.items() if spec.owner not in covered]
        if not self.partial and _BARE_ADAPTER not in self.faults.names:
            self.faults.add("missing (partial=True allows that)", *self.missing)
        self.faults.raise_if_any("the update")
        self.merger.check_loss()


def check_same_settings(trainer: Any, skeleton: Any) -> None:
    """What a trainer's module computes with besides its stored tensors, no update can send."""
    if not hasattr(getattr(trainer, "config", None), "get_text_config"):
        return
    theirs, ours = (model.config.get_text_config().to_dict() for model in (trainer, skeleton))
    differing = [
        f"{name} is {theirs[name]!r} for the trainer and {ours[name]!r} for the engine"
        for name in sorted(theirs.keys() & ours.keys())
        if _CHANGES_THE_OUTPUT.search(name) and theirs[name] != ours[name]
    ]
    if differing:
        raise WeightSyncError(
            f"the same weights would give other answers, because {'; '.join(differing)}: load an engine from this model"
        )


def same_memory(first: Tensor | None, second: Tensor) -> bool:
    def place(tensor: Tensor) -> tuple[object, ...]:
        return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.stride()

    return first is not None and place(first) == place(second)


def checked_copy(adapter: AdapterWeights, layout: Layout) -> AdapterWeights:
    """In host memory, where it outlasts the engine's sleep and the trainer's next step."""
    check_layer_targets(adapter, layout)
    faults = Faults()
    for name, loras in adapter.loras.items():
        for lora in loras:
            if fault := _lora_fault(lora, layout.spec_for_lora(name)):
                faults.add(fault, name)
    dtypes: dict[str, torch.dtype] = {}
    for name, tensor in adapter.replaced.items():
        spec = _replaced_spec(name, layout)
        dtypes[name] = spec.dtype if spec else tensor.dtype
        if fault := _misfit(name, tensor, spec) or _bad_value(tensor, dtypes[name]):
            faults.add(fault, name)
    faults.raise_if_any("the adapter")

    def copy(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Contiguous, as its copy for a graph is, so that the same kernel takes both."""
        return tensor.detach().to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)

    return AdapterWeights(
        {name: tuple(lora.map(copy) for lora in loras) for name, loras in adapter.loras.items()},
        {name: copy(tensor, dtypes[name]) for name, tensor in adapter.replaced.items()},
    )


def _replaced_spec(key: str, layout: Layout) -> WeightSpec | None:
    name, row = split_row(key)
    if (spec := layout.specs.get(name)) is None or row is None:
        return spec
    return replace(spec, shape=spec.shape[1:]) if spec.shape and row < spec.shape[0] else None


def _lora_fault(lora: Lora, spec: WeightSpec | None) -> str | None:
    if spec is None:
        return _UNKNOWN
    if lora.shape != spec.shape:
        return f"of shape {lora.shape} where the engine has {spec.shape}"
    faults = (why_unreadable(tensor) or _bad_value(tensor, tensor.dtype) for tensor in lora.tensors().values())
    return next(filter(None, faults), None)


def _misfit(name: str, tensor: Tensor, spec: WeightSpec | None) -> str | None:
    if spec is None:
        return _BARE_ADAPTER if any(part.startswith(_PEFT_PARTS) for part in name.split(".")) else _UNKNOWN
    if reason := why_unreadable(tensor):
        return reason
    if tuple(tensor.shape) != spec.shape:
        hint = "" if tensor.numel() else " (still partitioned? pass the trainer's module, and we gather it)"
        return f"of shape {tuple(tensor.shape)} where the engine has {spec.shape}{hint}"
    if tensor.dtype != spec.dtype and not (_is_plain_float(tensor.dtype) and _is_plain_float(spec.dtype)):
        return f"of dtype {tensor.dtype} where the engine has {spec.dtype}"
    return None


def _bad_value(tensor: Tensor, dtype: torch.dtype) -> str | None:
    if not _is_plain_float(dtype) or not tensor.numel():
        return None
    # Both tests carry any NaN and need no temporary. The sum is the faster, but can overflow by itself.
    if torch.finfo(dtype).max >= torch.finfo(tensor.dtype).max and math.isfinite(tensor.detach().sum()):
        return None
    if torch.stack(tensor.detach().aminmax()).to(dtype).isfinite().all():
        return None
    return f"with a NaN, an infinity or a value too large for {dtype}"


def _is_plain_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1  # 8-bit floats mean nothing without their scales
