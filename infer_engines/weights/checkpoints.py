"""Reads a saved model or a saved PEFT adapter."""

import contextlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from infer_engines.errors import SwiftliteError, WeightSyncError
from infer_engines.lora import AdapterWeights
from infer_engines.weights.conversion import natural_order
from infer_engines.weights.modules import unwrap
from infer_engines.weights.names import Faults
from infer_engines.weights.reading import read_adapter
from infer_engines.weights.sharding import Ranks
from infer_engines.weights.trees import with_tensors

ADAPTER_CONFIG = "adapter_config.json"
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# The others, such as PiSSA, move part of the base into the adapter, which then fits no base that an engine has.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def read_tensors(place: str) -> Iterator[tuple[str, Tensor]]:
    """Of a folder or a hub id, one at a time and a layer's together."""
    with _reading(place):
        files = _weight_files(place)
        located = [(name, file) for file in files for name in _names_in(file)]
        unpickle = lru_cache(1)(_unpickle)
        for name, file in sorted(located, key=lambda pair: natural_order(pair[0])):
            if file.suffix == ".safetensors":
                # Opened for each tensor, so that the pages already read are let go.
                with safetensors.safe_open(file, "pt") as opened:
                    tensor = opened.get_tensor(name)
            else:
                tensor = unpickle(file)[name]
            yield name, tensor


def adapter_base(place: str) -> str | None:
    """The base model, if `place` is a PEFT checkpoint."""
    with _reading(place):
        if (file := transformers.utils.find_adapter_config_file(place)) is None:
            return None
        base = json.loads(Path(file).read_bytes()).get("base_model_name_or_path")
    if not base:
        raise WeightSyncError(f"the {ADAPTER_CONFIG} of {place} names no base model")
    return str(base)


def saved_rank(folder: str) -> int:
    """The highest in a PEFT checkpoint."""
    with _reading(folder):
        config = json.loads(Path(folder, ADAPTER_CONFIG).read_bytes())
        return int(max([config.get("r") or 0, *(config.get("rank_pattern") or {}).values()]))


def load_adapter(place: str, skeleton: Any) -> AdapterWeights:
    """PEFT itself reads the adapter, onto a copy of the model whose tensors take no memory."""
    with _reading(place):
        if transformers.utils.find_adapter_config_file(place) is None:
            raise WeightSyncError(f"{place} is not a PEFT checkpoint: it has no {ADAPTER_CONFIG}")
        hollow = with_tensors(skeleton, lambda tensor: torch.zeros((), device="cpu").expand(tensor.shape))
        vars(hollow).pop("peft_config", None)  # left by an earlier adapter, and PEFT would warn of it and add to it
        return read_adapter(attach_adapter(hollow, place, is_hollow=True), Ranks())[0]


def attach_adapter(model: Any, place: str, *, is_hollow: bool = False) -> Any:
    """Like `PeftModel.from_pretrained`, which only warns of a tensor that fits no layer or a layer that gets none."""
    import peft

    with _reading(f"the {ADAPTER_CONFIG} of {place}"):
        config = peft.PeftConfig.from_pretrained(place)
    if is_hollow and (init := getattr(config, "init_lora_weights", True)) not in _INITS_THAT_KEEP_THE_BASE:
        raise WeightSyncError(
            f"{place} was trained on a base that init_lora_weights={init!r} had changed: "
            "pass the live model, or save it as plain LoRA"
        )
    config.inference_mode = True
    config.base_model_name_or_path = model.name_or_path or None  # or PEFT warns that it has moved
    with torch.random.fork_rng(devices=[]):
        adapted = peft.get_peft_model(model, config)
    renaming = getattr(model, "_checkpoint_conversion_mapping", None)
    saved = peft.load_peft_weights(place, "cpu", **({"key_mapping": renaming} if renaming else {}))
    for name, parameter in adapted.named_parameters(remove_duplicate=False) if is_hollow else ():
        if name in saved:  # a tensor of the base that was saved too: a bias, or a resized embedding
            parameter.data = torch.empty(parameter.shape, device="cpu")
            parameter.requires_grad_()
    result = peft.set_peft_model_state_dict(adapted, saved)
    faults = Faults()
    faults.add("matching no module", *result.unexpected_keys)
    faults.add("missing", *(name for name in result.missing_keys if ".lora_" in name))
    faults.raise_if_any(f"the adapter {place}")
    return unwrap(adapted)


def _weight_files(place: str) -> list[Path]:
    for name in _WEIGHT_FILES:
        if single := _find(place, name):
            return [single]
        if index := _find(place, f"{name}.index.json"):
            shards = {
                name: _find(place, name) for name in sorted({*json.loads(index.read_bytes())["weight_map"].values()})
            }
            if absent := [name for name, file in shards.items() if file is None]:
                raise WeightSyncError(f"{place} lacks {', '.join(absent)}")
            return [file for file in shards.values() if file]
    raise WeightSyncError(f"{place} has no {' or '.join(_WEIGHT_FILES)}: save the model with save_pretrained")


def _find(place: str, name: str) -> Path | None:
    if Path(place).is_dir():
        return file if (file := Path(place, name)).is_file() else None
    found = transformers.utils.cached_file(place, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _names_in(file: Path) -> list[str]:
    if file.suffix != ".safetensors":
        return list(_unpickle(file))
    with safetensors.safe_open(file, "pt") as opened:
        return list(opened.keys())


def _unpickle(file: Path) -> dict[str, Tensor]:
    return dict(torch.load(file, "cpu", weights_only=True, mmap=True))


@contextlib.contextmanager
def _reading(place: str) -> Iterator[None]:
    try:
        yield
    except (SwiftliteError, MemoryError):
        raise
    except Exception as error:  # the hub, safetensors, pickle and PEFT each have errors of their own
        reason = " ".join(str(error).split())[:500]
        raise WeightSyncError(f"cannot read {place}: {type(error).__name__}: {reason}") from error
