"""From the keywords that all of ms-swift's engines share, and from a checkpoint's `args.json`, to an engine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from infer_engines import protocol
from infer_engines.errors import InvalidRequestError
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest
from infer_engines.weights.adapter_config import ADAPTER_CONFIG
from swiftlite.compat.refusals import refusal, refuse_if_set, without
from swiftlite.compat.template import Template, checked_template
from swiftlite.data.modelscope_hub import download_model
from swiftlite.data.text import expanded
from swiftlite.templates.image_sizes import resizing_for
from swiftlite.templates.model_settings import ModelSettings, config_and_places
from swiftlite.templates.prompting import Prompting
from swiftlite.templates.saved_arguments import SavedArguments, read_object, take_keywords

_ONLY_TEXT = "the engines only generate text"
_LACKING = {
    "hub_token": "set HF_TOKEN",
    "revision": "download that revision and pass its folder",
    "num_labels": _ONLY_TEXT,
}


@dataclass
class Loaded:
    engine: protocol.InferEngine
    template: Template
    adapter: AdapterRequest | None  # for the calls that name none
    config: dict[str, Any]  # the model's
    load_args: bool
    ignore_plugins: bool
    is_quantised: bool  # by `args.json`, so that any adapter is part of the engine's model
    _checked: set[tuple[AdapterRequest, bool]] = field(default_factory=set)

    def adapter_for(self, given: AdapterRequest | None, *, with_images: bool) -> AdapterRequest | None:
        """A call's own adapter cannot change the engine, so it must have been trained on such a one."""
        if isinstance(given, AdapterRequest) and self.load_args and (given, with_images) not in self._checked:
            if saved := SavedArguments.checked(given.path, ignore_plugins=self.ignore_plugins):
                advice = "give this adapter to an engine of its own, as adapters="
                if not self.config.get("quantization_config") and saved.quantization():
                    raise saved.refusal(f"quantises the base model: {advice}")
                vision = self.engine.vision if with_images else None
                if vision and vision.resizing != resizing_for(self.config, saved, self.template.max_pixels):
                    raise saved.refusal(f"gives images other sizes than this engine does: {advice}")
            self._checked.add((given, with_images))
        return given or self.adapter


def load(model: Any, backend: str, given: Mapping[str, Any]) -> Loaded:
    """Options that are not ms-swift's shared ones go to `load_engine`, which refuses those that it does not know."""
    options: dict[str, Any] = without(given, _LACKING) | {"backend": backend}
    if not options.pop("use_hf", True) and isinstance(model, str | os.PathLike):
        model = _from_modelscope(os.fspath(model))
    _check_model(model, options)
    adapter = _adapter(options.pop("adapters", ()), options.pop("adapter_names", ()))
    load_args, ignore_plugins = take_keywords(options)
    saved = (
        SavedArguments.checked(adapter and adapter.path, model, ignore_plugins=ignore_plugins) if load_args else None
    )
    template, template_type = options.pop("template", None), options.pop("template_type", None)
    if template is None:
        fields = saved.prompting() if saved else {}
        fields["template"] = template_type or fields.get("template")
        prompting = Prompting(**fields)
    else:
        refuse_if_set(given, dict.fromkeys(("template_type", "tokenizer"), "template= has its own"))
        options["tokenizer"] = checked_template(template).processor
    if "torch_dtype" in options:
        refuse_if_set(given, {"dtype": "torch_dtype is given too"})
        options["dtype"] = options.pop("torch_dtype")

    config, places = config_and_places(model, options.get("trust_remote_code", False))
    is_live, config = not isinstance(model, str | os.PathLike), config.to_dict()
    settings = ModelSettings.of(config, saved, options, template and template.max_pixels)
    if is_live:
        if saved and settings.quantization:
            raise saved.refusal("quantises the base model: pass the model's folder or id in place of the module")
        settings = ModelSettings(resizing=settings.resizing)
    on_top = None
    if settings.quantization and adapter:
        on_top, adapter = str(adapter.path), None
    elif settings.quantization and len(places) > 1:  # `model` is itself the adapter
        on_top, model = places
        options.setdefault("tokenizer", on_top if Path(str(on_top), "tokenizer_config.json").is_file() else None)

    engine = load_engine(**settings.engine_arguments(model, on_top, options))
    try:
        if adapter:
            engine.infer([], adapter_request=adapter)  # reads it, so that a wrong one fails here
        template = template or Template.of(engine.vision.processor if engine.vision else engine.tokenizer, prompting)
        return Loaded(engine, template, adapter, config, load_args, ignore_plugins, settings.quantization is not None)
    except BaseException:
        engine.close()
        raise


def _from_modelscope(name: str) -> str:
    folder = expanded(name) if expanded(name).is_dir() else download_model(name)
    config = folder / ADAPTER_CONFIG
    if config.is_file() and not Path(base := str(read_object(config).get("base_model_name_or_path"))).is_dir():
        advice = f"pass its base model {base} as the model, and adapters=[{str(folder)!r}]"
        raise refusal("use_hf=False with an adapter as the model", advice)
    return str(folder)


def _check_model(model: Any, options: dict[str, Any]) -> None:
    """Takes out the options that describe the model, which are accepted when they say what is so anyway."""
    is_place = isinstance(model, str | os.PathLike)
    if (task_type := options.pop("task_type", "causal_lm")) != "causal_lm":
        raise refusal(f"task_type={task_type!r}", _ONLY_TEXT)
    if not options.pop("reranker_use_activation", True):
        raise refusal("reranker_use_activation", _ONLY_TEXT)
    if (model_type := options.pop("model_type", None)) is not None:
        actual = _saved_model_type(model) if is_place else model.config.model_type
        if model_type != actual:
            raise refusal(f"model_type={model_type!r}", f"the model's config decides, and it says {actual!r}")


def _saved_model_type(model: object) -> object:
    from transformers import PretrainedConfig

    from infer_engines.models.loading import place_of, reading_model

    with reading_model(place := place_of(model)):
        return PretrainedConfig.get_config_dict(place)[0].get("model_type")


def _adapter(paths: Any, names: Any) -> AdapterRequest | None:
    paths, names = ([value] if isinstance(value, str | os.PathLike) else list(value) for value in (paths, names))
    if len(paths) > 1:
        raise refusal("several adapters", "give one, or choose among several with each call's adapter_request")
    if len(names) > len(paths):
        raise InvalidRequestError(f"there are more adapter_names than adapters: {names}")
    return AdapterRequest(names[0] if names else "default", paths[0]) if paths else None
