"""A multimodal model's language model by itself, which is what `AutoModelForCausalLM` gives a trainer of Qwen3.5."""

import copy
import re
from collections.abc import Iterable
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

_LANGUAGE_MODEL = re.compile(r"\b(language|text)_model\.")


def text_name(name: str) -> str:
    """What the text-only model calls a tensor of the multimodal one."""
    return _LANGUAGE_MODEL.sub("", name, count=1)


def text_paths(model: Any) -> dict[str, str]:
    """The model's own path for each module that has another one in the text-only model.

    Empty unless `AutoModelForCausalLM` gives such a model for its checkpoint. One from elsewhere is another model.
    """
    paths = [path for path, _ in model.named_modules(remove_duplicate=False) if _LANGUAGE_MODEL.search(f"{path}.")]
    if not paths or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type) in (None, type(model).__name__):
        return {}
    return {text_name(f"{path}.")[:-1]: path for path in paths}


def are_text_names(names: Iterable[str], model: Any) -> bool:
    """Whether these tensors are named as in the text-only model, and not as in `model`."""
    own = {path for path, _ in model.named_modules(remove_duplicate=False)}
    other = tuple(f"{path}." for path in text_paths(model).keys() - own if path.count(".") <= 1)
    return any(name.startswith(other) for name in names)


def text_model_over(model: Any) -> Any:
    """The text-only class around `model`'s own decoder and head."""
    config = model.config.get_text_config()
    with torch.device("meta"):
        text = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))
    paths = text_paths(model)
    for name in list(text._modules):
        text._modules[name] = model.get_submodule(paths.get(name, name))
    text.config, text.name_or_path = config, model.name_or_path
    return text


def put_back_(text: Any, model: Any) -> None:
    """Gives `model` the children that have been replaced in its `text_model_over`."""
    paths = text_paths(model)
    for name, child in text._modules.items():
        parent, _, leaf = paths.get(name, name).rpartition(".")
        model.get_submodule(parent)._modules[leaf] = child
