"""A PEFT checkpoint's adapter_config.json, read without importing torch."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from infer_engines.errors import WeightSyncError

ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "*.model", "*.tiktoken"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.*"),
)

REFUSED_FIELDS = {
    "alora_invocation_tokens": "aLoRA acts only on the tokens after its invocation",
    "arrow_config": "Arrow routes each token between other adapters",
    "megatron_config": "its layers are Megatron's",
}
# A release of peft that lacks one of these only warns, and then computes another model.
_NEWER_FIELDS = ("trainable_token_indices", "target_parameters", "use_bdlora", "kasa_config", "ensure_weight_tying")

_NUMBERS: dict[str, Any] = {"r": int, "lora_alpha": int | float, "lora_dropout": int | float}

INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
# The others move part of the base into the adapter. These need no data or random numbers, so PEFT can do it again.
_REPEATABLE_INITS = ("pissa", "olora", "loftq")


def read_config(file: str | Path) -> dict[str, Any]:
    config = json.loads(Path(file).read_bytes())
    if not isinstance(config, dict):
        raise WeightSyncError(f"{file} must hold a JSON object")
    for name, kind in _NUMBERS.items():
        if not isinstance(value := config.get(name, 0), kind) or not math.isfinite(value):
            raise WeightSyncError(f"{name} in {file} must be a {'whole ' * (kind is int)}number, not {value!r}")
    return config


def check_fields(place: str, config: Mapping[str, Any], known: Collection[str]) -> None:
    """`known` are the fields of the installed peft's class for this config."""
    for name, reason in REFUSED_FIELDS.items():
        if config.get(name):
            raise WeightSyncError(f"{place} sets {name}, which is not supported, because {reason}")
    if lacking := [name for name in _NEWER_FIELDS if config.get(name) and name not in known]:
        raise WeightSyncError(f"{place} sets {lacking[0]}, which the installed peft would ignore: upgrade it")


def check_base_is_unchanged(place: str, config: Mapping[str, Any], *, can_repeat: bool) -> None:
    """With `can_repeat`, PEFT has the base's values, and may change them as it did before the training."""
    if (init := config.get("init_lora_weights", True)) not in INITS_THAT_KEEP_THE_BASE:
        cause, is_repeatable = f"init_lora_weights={init!r}", str(init).lower() in _REPEATABLE_INITS
    elif config.get("kasa_config"):
        cause, is_repeatable = "kasa_config", True
    else:
        return
    if not (can_repeat and is_repeatable):
        loading = ", load a native engine from the folder (--merge_lora true)" if is_repeatable else ""
        raise WeightSyncError(
            f"{place} was trained on a base that {cause} had changed: "
            f"pass the live model{loading}, or save it as plain LoRA"
        )


def layer_order(replication: Any) -> list[int]:
    """For each layer of a model with this `layer_replication`, the base's layer that it is a copy of."""
    return [layer for start, end in replication or () for layer in range(start, end)]


def at_revision(base: str, revision: str | None) -> str:
    """Where the base is as the adapter was trained on it. A folder has no revisions."""
    if revision in (None, "main") or Path(base).is_dir():
        return base
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.py", "model*.safetensors", *TOKENIZER_FILES]
    folder = snapshot_download(base, revision=revision, allow_patterns=patterns)
    if not any(Path(folder).glob("*.safetensors")):
        snapshot_download(base, revision=revision, allow_patterns=["pytorch_model*.bin"])
    return str(folder)


def subfolder_hint(folder: Path) -> str:
    """The end of a message. PEFT saves each adapter that is not called "default" in a subfolder."""
    inner = sorted(str(file.parent) for file in folder.glob(f"*/{ADAPTER_CONFIG}"))
    return f": choose one of its adapters, such as {inner[-1]}" if inner else ""
