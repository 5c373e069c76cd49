"""`load_engine`: finds a backend by name, and starts an engine on it."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Mapping
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from infer_engines import __version__, checks
from infer_engines.backends.base import OPTIONAL_FEATURES, ModelRequest, check_options
from infer_engines.errors import BackendUnavailableError, InvalidRequestError, UnsupportedError, name_choices
from infer_engines.protocol import InferEngine

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

ENTRY_POINT_GROUP = "swiftlite.backends"  # for other packages' backends

# Not entry points, so that a checkout works without being installed.
_BUILT_IN = {
    "native": "infer_engines.backends.native.loading:load",
    "transformers": "infer_engines.backends.transformers.backend:load",
    "vllm": "infer_engines.backends.vllm.loading:load",
    "lmdeploy": "infer_engines.backends.lmdeploy.loading:load",
    "sglang": "infer_engines.backends.sglang.loading:load",
    "xllm": "infer_engines.backends.xllm.loading:load",
    "remote": "infer_engines.backends.remote.loading:load",
}
_HAVE_NO_SELF_TEST = ("vllm", "sglang")  # of their batch-invariant modes


def load_engine(
    model: str | os.PathLike[str] | torch.nn.Module,
    backend: str = "native",
    *,
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    max_model_len: int | None = None,
    share_weights: bool | None = None,
    merge_lora: bool | None = None,
    trust_remote_code: bool = False,
    deterministic: bool = False,
    draft_model: str | os.PathLike[str] | torch.nn.Module | None = None,
    num_speculative_tokens: int | None = None,
    replicas: int | None = None,
    ray_options: Mapping[str, Any] | None = None,
    **backend_options: Any,
) -> InferEngine:
    """Start an engine on a hub id, a folder or a trainer's live module, which is never changed."""
    from infer_engines.engine.collective_core import CollectiveCore
    from infer_engines.engine.core import EngineCore, LocalCore
    from infer_engines.engine.engine import Engine
    from infer_engines.engine.invariance import check_invariance
    from infer_engines.weights.sources import failing_on_all_ranks

    with failing_on_all_ranks(model):
        load = find_backend(backend)
        features = _features_that_are_on(deterministic, draft_model, num_speculative_tokens)
        backend_options |= features
        if inspect.getfullargspec(load).varkw is None:  # one that passes options on checks them itself
            check_options(backend, backend_options, inspect.getfullargspec(load).kwonlyargs)
        settings = tokenizer, dtype, device, max_model_len, share_weights, trust_remote_code, merge_lora
        request = ModelRequest(model, *settings, deterministic=deterministic)
        if replicas is None and ray_options is not None:
            raise InvalidRequestError("ray_options are those of each replica, so they need replicas=")
        if replicas is not None and backend == "remote":
            raise UnsupportedError("the remote backend cannot take replicas: give its server --replicas")
        if not isinstance(draft_model, str | os.PathLike | None):
            if backend != "native" or replicas is not None:
                raise UnsupportedError("only a native engine in this process takes a module as draft_model: save it")
            features["draft_model"] = type(draft_model).__name__  # the backend copies it, and we must not keep it

    if replicas is None:
        loaded = load(request, **backend_options)
    else:
        from infer_engines.executors.ray_cluster import on_ray

        loaded = on_ray(load, request, backend_options, replicas, ray_options)
    if isinstance(loaded, EngineCore):  # the weights are not its own
        return Engine(loaded)
    engine = Engine(LocalCore(loaded) if loaded.colocated_group is None else CollectiveCore(loaded))
    engine.core.merge_lora, engine.core.features = merge_lora, features
    source, loaded.first_update = loaded.first_update, None
    try:
        if source is not None:
            engine.update_weights(source, version=0)
        if deterministic and backend in _HAVE_NO_SELF_TEST:
            check_invariance(engine)
    except BaseException:
        engine.close()
        raise
    return engine


def features_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Among keywords for `load_engine`, those of `OPTIONAL_FEATURES` that are on, as a backend gets them."""
    return _features_that_are_on(**{name: options[name] for name in OPTIONAL_FEATURES if name in options})


def _features_that_are_on(
    deterministic: object = False, draft_model: object = None, num_speculative_tokens: object = None
) -> dict[str, Any]:
    features: dict[str, Any] = {"deterministic": True} if checks.flag("deterministic", deterministic) else {}
    if draft_model is not None:
        features["draft_model"] = _checked_draft(draft_model)
    if num_speculative_tokens is not None:
        count = checks.integer("num_speculative_tokens", num_speculative_tokens, low=0 if draft_model is None else 1)
        features |= {"num_speculative_tokens": count} if count else {}
    return features


def backend_names() -> list[str]:
    return sorted(_entry_points())


def find_backend(name: str) -> Callable[..., Any]:
    """Its `load` function, from a `ModelRequest` and its own options to a `Backend`."""
    found = _entry_points()
    if not isinstance(name, str) or name not in found:
        raise BackendUnavailableError(f"there is no backend {name!r}: {name_choices(str(name), found)}")
    try:
        load: Callable[..., Any] = found[name].load()
    except ImportError as error:
        raise BackendUnavailableError(f"the {name} backend cannot be imported: {error}") from error
    return load


def describe_backend(name: str) -> str:
    """Its version and what it can do here, by the `probe` and `RELEASES` that its module may have beside `load`."""
    module = inspect.getmodule(find_backend(name))
    if releases := getattr(module, "RELEASES", None):
        origin = f"{releases.package} {releases.require()}"
    elif package := _entry_points()[name].dist:
        origin = f"{package.name} {package.version}"
    else:
        origin = f"swiftlite {__version__}"
    probe = getattr(module, "probe", None)
    return f"{origin}: {probe()}" if probe else origin


def _checked_draft(given: object) -> str | torch.nn.Module:
    """A folder's path is made absolute, since a worker may have another working directory."""
    if isinstance(given, str | os.PathLike) and (place := str(os.fspath(given))):
        is_folder = given != "self" and os.path.isdir(place)  # noqa: PTH112, as pathlib raises for a long name
        return str(Path(place).absolute()) if is_folder else place
    from torch import nn

    if not isinstance(given, nn.Module):
        raise checks.refusal("draft_model", '"self", a hub id, a folder or a torch module', given)
    return given


def _entry_points() -> dict[str, EntryPoint]:
    built_in = [EntryPoint(name, value, ENTRY_POINT_GROUP) for name, value in _BUILT_IN.items()]
    return {entry.name: entry for entry in [*entry_points(group=ENTRY_POINT_GROUP), *built_in]}
