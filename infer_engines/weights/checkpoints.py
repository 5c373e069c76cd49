"""Reads a saved model or a saved PEFT adapter."""

import contextlib
import copy
import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor

from infer_engines.errors import SwiftliteError, WeightSyncError
from infer_engines.lora import AdapterWeights
from infer_engines.weights import adapter_config, resizing, text_only
from infer_engines.weights.adapter_config import ADAPTER_CONFIG
from infer_engines.weights.conversion import natural_order
from infer_engines.weights.names import Faults
from infer_engines.weights.reading import read_adapter
from infer_engines.weights.sharding import Ranks
from infer_engines.weights.trees import with_tensors

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_PEFT_PREFIX = "base_model.model."
# Of a layer in `modules_to_save`, `save_embedding_layers` adds a second copy and the frozen original.
_UNUSED_COPY = re.compile(r"\.(modules_to_save|original_module)(?=\.\w+$)")


def read_tensors(place: str, is_wanted: Callable[[str], bool] = lambda name: True) -> Iterator[tuple[str, Tensor]]:
    """Of a folder or a hub id, one at a time and a layer's together."""
    with _reading(place):
        files = _weight_files(place)
        located = [(name, file) for file in files for name in _names_in(file) if is_wanted(name)]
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
        if transformers.utils.find_adapter_config_file(place) is None:
            if (hint := adapter_config.subfolder_hint(Path(place))) and not _find(place, "config.json"):
                raise WeightSyncError(f"{place} has no config.json or {ADAPTER_CONFIG}{hint}")
            return None
        config = _config_of(place)
        if not (base := config.get("base_model_name_or_path")):
            raise WeightSyncError(f"the {ADAPTER_CONFIG} of {place} names no base model")
        return adapter_config.at_revision(str(base), config.get("revision"))


def saved_rank(folder: str) -> int:
    """The highest in a PEFT checkpoint."""
    with _reading(folder):
        config = _config_of(folder)
        return int(max([config.get("r") or 0, *(config.get("rank_pattern") or {}).values()]))


def saved_layer_order(place: str) -> list[int]:
    """Empty without `layer_replication`."""
    with _reading(place):
        return adapter_config.layer_order(_config_of(place).get("layer_replication"))


def trained_vocab_size(place: str, model: Any, base_size: int) -> int:
    """That of the model which a PEFT checkpoint was saved from, or as PEFT's auto classes would resize it."""
    with _reading(place):
        return resizing.saved_vocab_size(_saved_tensors(place, model), model) or size_for_tokenizer(place, base_size)


def size_for_tokenizer(place: str, base_size: int) -> int:
    """The vocabulary size that holds the tokens which were added to the tokenizer in a PEFT checkpoint."""
    with _reading(place):
        if (end := _end_of_added_tokens(place)) <= base_size:
            return base_size
        # Some base models have tokens past their own embedding, and nobody has resized those.
        base, base_end = _config_of(place).get("base_model_name_or_path"), 0
        with contextlib.suppress(OSError, ValueError):  # the base may have moved
            base_end = _end_of_added_tokens(base) if base else 0
        return end if end > base_end else base_size


def trained_config(place: str, base: Any) -> Any:
    """That of the adapter's model if it has another shape than `base`, or else None."""
    order, base_size = saved_layer_order(place), resizing.vocab_size_of(base)
    if not (added := trained_vocab_size(place, base, base_size) - base_size) and not order:
        return None
    config = copy.deepcopy(base.config)
    config.get_text_config().vocab_size += added
    if order:
        resizing.repeat_layers_(config.get_text_config(), order)
    return config


def load_adapter(place: str, skeleton: Any, *, with_base: bool = False) -> AdapterWeights:
    """PEFT itself reads the adapter, onto a copy of the model whose tensors take no memory.

    `with_base` says that the adapter's own base goes to the engine too, with its layers in the adapter's order.
    """
    with _reading(place):
        config = _peft_config(place, can_repeat_init=False)
        saved = _saved_tensors(place, skeleton)
        _check_shape(place, config, saved, skeleton, with_base)
        # The engine has the layers already, and an initialisation would only be overwritten.
        config.layer_replication, config.init_lora_weights = None, True
        hollow = with_tensors(skeleton, lambda tensor: torch.zeros((), device="cpu").expand(tensor.shape))
        vars(hollow).pop("peft_config", None)  # left by an earlier adapter, and PEFT would warn of it and add to it
        *_, head = resizing.vocabulary_layers(hollow)
        if getattr(config, "trainable_token_indices", None) and f"{_PEFT_PREFIX}{head}.lora_A.weight" in saved:
            hollow.tie_weights()  # a merge may have untied the head, and PEFT then refuses the two together
        _attach_(hollow, place, config, saved, is_hollow=True)
        return read_adapter(hollow, Ranks(), is_saved=True)[0]


def attach_adapter(model: Any, place: str) -> Any:
    """Like PEFT's auto classes, which only warn of a tensor that fits no layer or a layer that gets none."""
    with _reading(place), torch.random.fork_rng(devices=[]):
        config = _peft_config(place, can_repeat_init=True)
        resizing.resize_vocabulary_(model, trained_vocab_size(place, model, resizing.vocab_size_of(model)))
        _attach_(model, place, config, _saved_tensors(place, model), is_hollow=False)
    return model


def _attach_(model: Any, place: str, config: Any, saved: dict[str, Tensor], *, is_hollow: bool) -> None:
    import peft

    is_text_only = text_only.are_text_names((name.removeprefix(_PEFT_PREFIX) for name in saved), model)
    trained = text_only.text_model_over(model) if is_text_only else model
    config.inference_mode = True
    config.base_model_name_or_path = model.name_or_path or None  # or PEFT warns that it has moved
    with torch.random.fork_rng(devices=[]):
        adapted = peft.get_peft_model(trained, config).requires_grad_(False)
    for name, parameter in adapted.named_parameters(remove_duplicate=False) if is_hollow else ():
        if name in saved:  # a tensor of the base that was saved too: a bias, or an embedding
            parameter.data = torch.empty(parameter.shape, device="cpu")
            parameter.requires_grad_()
    result = peft.set_peft_model_state_dict(adapted, saved)
    if trained is not model:
        text_only.put_back_(trained, model)

    faults = Faults()
    faults.add("matching no module", *result.unexpected_keys)
    faults.add("missing", *(name for name in result.missing_keys if ".lora_" in name or ".modules_to_save." in name))
    faults.raise_if_any(f"the adapter {place}")


def _check_shape(place: str, config: Any, saved: dict[str, Tensor], skeleton: Any, with_base: bool) -> None:
    order = adapter_config.layer_order(getattr(config, "layer_replication", None))
    size, tokens = resizing.vocab_size_of(skeleton), getattr(config, "trainable_token_indices", None) or []
    tokens = [token for each in tokens.values() for token in each] if isinstance(tokens, dict) else tokens
    if order and not (with_base and len(order) == skeleton.config.get_text_config().num_hidden_layers):
        difference = "layer_replication gives it other layers than its base"
    elif (trained := resizing.saved_vocab_size(saved, skeleton) or max([size - 1, *tokens]) + 1) != size:
        difference = f"its vocabulary has {trained} tokens where the engine has {size}"
    else:
        return
    raise resizing.OtherShapeError(f"{place} does not fit this engine, since {difference}: load an engine from it")


def _config_of(place: str) -> dict[str, Any]:
    if (file := transformers.utils.find_adapter_config_file(place)) is None:
        hint = adapter_config.subfolder_hint(Path(place))
        raise WeightSyncError(f"{place} is not a PEFT checkpoint: it has no {ADAPTER_CONFIG}{hint}")
    with _reading(f"the {ADAPTER_CONFIG} of {place}"):
        return adapter_config.read_config(file)


def _peft_config(place: str, *, can_repeat_init: bool) -> Any:
    import peft

    fields = _config_of(place)
    with _reading(f"the {ADAPTER_CONFIG} of {place}"):
        if (kind := peft.PEFT_TYPE_TO_CONFIG_MAPPING.get(method := fields.get("peft_type"))) is None:
            raise WeightSyncError(f"the {ADAPTER_CONFIG} of {place} has the peft_type {method!r}, and LoRA's is 'LORA'")
        adapter_config.check_fields(place, fields, [field.name for field in dataclasses.fields(kind)])
        adapter_config.check_base_is_unchanged(place, fields, can_repeat=can_repeat_init)
        fields.pop("runtime_config", None)  # as PEFT's own reader does
        config = peft.PeftConfig.from_peft_type(**fields)
    if config.is_prompt_learning:
        raise WeightSyncError(f"{place} is a prompt-learning adapter, and only LoRA is supported")
    return config


def _saved_tensors(place: str, model: Any) -> dict[str, Tensor]:
    import peft

    if Path(place).is_dir() and not any(_find(place, f"adapter_model.{kind}") for kind in ("safetensors", "bin")):
        raise WeightSyncError(f"{place} has no adapter_model.safetensors or adapter_model.bin")
    renaming = getattr(model, "_checkpoint_conversion_mapping", None)
    saved = peft.load_peft_weights(place, "cpu", **({"key_mapping": renaming} if renaming else {}))
    unused = {name for name in saved if _UNUSED_COPY.search(name) and _UNUSED_COPY.sub("", name) in saved}
    return {name: tensor for name, tensor in saved.items() if name not in unused}


def _end_of_added_tokens(place: str) -> int:
    """One past the last id. The files tell it without loading a tokenizer, which may run the folder's code."""
    if file := _find(place, "tokenizer.json"):
        ids = [token["id"] for token in json.loads(file.read_bytes())["added_tokens"]]
    else:
        ids = [*json.loads(file.read_bytes()).values()] if (file := _find(place, "added_tokens.json")) else []
    return int(max(ids, default=-1)) + 1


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
