"""A model's config as xLLM reads it.

For most models it knows only the names of transformers 4, and takes a default in silence for any that it misses.
"""

from typing import Any

import torch


def for_xllm(config: Any, as_saved: dict[str, Any], dtype: torch.dtype) -> dict[str, Any]:
    settings = _with_old_names(config.to_dict() | as_saved, config)
    if text := settings.get("text_config"):
        text = settings["text_config"] = _with_old_names(text, config.get_text_config())
        settings = text | {name: value for name, value in settings.items() if value is not None}
    for part in filter(None, (settings, text)):
        part.update(dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch.")))
    return settings


def _with_old_names(settings: dict[str, Any], config: Any) -> dict[str, Any]:
    old = {alias: settings[name] for alias, name in config.attribute_map.items() if name in settings}
    rope = dict(settings.get("rope_parameters") or {})
    if "rope_theta" in rope:
        old["rope_theta"] = rope.pop("rope_theta")
        if rope.keys() - {"rope_type", "type"}:
            old["rope_scaling"] = {"type": rope.get("rope_type")} | rope
    settings = settings | {name: value for name, value in old.items() if settings.get(name) is None}
    scaling = settings.get("rope_scaling") or {}
    if "mrope_section" in scaling and scaling.get("type", "default") == "default":
        settings["rope_scaling"] = scaling | {"type": "mrope"}
    return settings
