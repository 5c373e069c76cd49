"""The keywords that all of ms-swift's engines share, as a call of `load_engine`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer_engines.errors import InvalidRequestError
from infer_engines.protocol import InferEngine
from infer_engines.registry import load_engine
from infer_engines.requests import AdapterRequest
from swiftlite.compat.refusals import refusal, refuse_if_set, without
from swiftlite.compat.template import Template, checked_template
from swiftlite.templates.images import warn_of_resizing
from swiftlite.templates.prompting import Prompting
from swiftlite.templates.saved_arguments import SavedArguments

if TYPE_CHECKING:
    pass

_ONLY_TEXT = "the engines only generate text"
_LACKING = {
    "hub_token": "set HF_TOKEN",
    "revision": "download that revision and pass its folder",
    "num_labels": _ONLY_TEXT,
}


def start(model: Any, backend: str, given: Mapping[str, Any]) -> tuple[InferEngine, Template, AdapterRequest | None]:
    """Options that are not ms-swift's shared ones go to `load_engine`, which refuses those that it does not know."""
    options = without(given, _LACKING)
    _check_model(model, options)
    adapter = _adapter(options.pop("adapters", ()), options.pop("adapter_names", ()))
    template, template_type = options.pop("template", None), options.pop("template_type", None)
    if template is None:
        prompting = _saved_prompting([adapter and adapter.path, model], template_type)
    else:
        refuse_if_set(given, dict.fromkeys(("template_type", "tokenizer"), "template= has its own"))
        options["tokenizer"] = checked_template(template).processor
    if "torch_dtype" in options:
        refuse_if_set(given, {"dtype": "torch_dtype is given too"})
        options["dtype"] = options.pop("torch_dtype")

    engine = load_engine(model, backend, **options)
    try:
        if adapter:
            engine.infer([], adapter_request=adapter)  # reads it, so that a wrong one fails here
        if vision := engine.vision:
            warn_of_resizing({})
        return engine, template or Template.of(vision.processor if vision else engine.tokenizer, prompting), adapter
    except BaseException:
        engine.close()
        raise


def _check_model(model: Any, options: dict[str, Any]) -> None:
    """Takes out the options that describe the model, which are accepted when they say what is so anyway."""
    is_place = isinstance(model, str | os.PathLike)
    if (task_type := options.pop("task_type", "causal_lm")) != "causal_lm":
        raise refusal(f"task_type={task_type!r}", _ONLY_TEXT)
    if not options.pop("reranker_use_activation", True):
        raise refusal("reranker_use_activation", _ONLY_TEXT)
    if not options.pop("use_hf", True) and is_place and not Path(model).is_dir():
        raise refusal("use_hf=False", "ids are the Hugging Face Hub's, so download the model and pass its folder")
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


def _saved_prompting(places: Sequence[object], template_type: str | None) -> Prompting:
    """A model that ms-swift has trained is prompted as it was then. An adapter's arguments come before its base's."""
    saved = SavedArguments.find(*(Path(place) for place in places if isinstance(place, str | os.PathLike)))
    if saved:
        saved.check(is_adapter=saved.path.with_name("adapter_config.json").is_file())
    fields = saved.prompting() if saved else {}
    fields["template"] = template_type or fields.get("template")
    return Prompting(**fields)
