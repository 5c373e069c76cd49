"""Finds a backend by name and puts the front on it."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any

from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.errors import BackendUnavailableError, InvalidRequestError, UnsupportedError, name_choices
from infer_engines.protocol import InferEngine

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

ENTRY_POINT_GROUP = "swiftlite.backends"


def load_engine(
    model: str | os.PathLike[str] | torch.nn.Module,
    backend: str = "native",
    *,
    tokenizer: str | os.PathLike[str] | PreTrainedTokenizerBase | None = None,
    dtype: str | torch.dtype = "auto",
    device: str | torch.device = "auto",
    max_model_len: int | None = None,
    share_weights: bool | None = None,
    trust_remote_code: bool = False,
    replicas: int | None = None,
    ray_options: Mapping[str, Any] | None = None,
    **backend_options: Any,
) -> InferEngine:
    """Start an engine on a hub id, a folder or a trainer's live module, which is never changed."""
    with failing_on_all_ranks(model):
        load = _find_backend(backend)
        if inspect.getfullargspec(load).varkw is None:  # one that passes options on checks them itself
            check_options(backend, backend_options, inspect.getfullargspec(load).kwonlyargs)
        request = ModelRequest(model, tokenizer, dtype, device, max_model_len, share_weights, trust_remote_code)
        if replicas is None and ray_options is not None:
            raise InvalidRequestError("ray_options are those of each replica, so they need replicas=")
        if replicas is not None and backend == "remote":
            raise UnsupportedError("the remote backend cannot take replicas: give its server --replicas")

    from infer_engines.engine.collective_core import ColocatedEngine
    from infer_engines.engine.engine import Engine

    if replicas is None:
        loaded = load(request, **backend_options)
    else:
        from infer_engines.executors.ray_cluster import on_ray

        loaded = on_ray(load, request, backend_options, replicas, ray_options)
    engine = (loaded.front or (Engine if loaded.colocated_group is None else ColocatedEngine))(loaded)
    source, loaded.first_update = loaded.first_update, None
    if source is not None:
        try:
            engine.update_weights(source, version=0)
        except BaseException:
            engine.close()
            raise
    return engine


def backend_names() -> list[str]:
    return sorted(entry_points(group=ENTRY_POINT_GROUP).names)


def describe_backend(name: str) -> str:
    """Its version and what it can do here, by the `probe` and `RELEASES` that its module may have beside `load`."""
    module = inspect.getmodule(_find_backend(name))
    if releases := getattr(module, "RELEASES", None):
        origin = f"{releases.package} {releases.require()}"
    else:
        package = entry_points(group=ENTRY_POINT_GROUP)[name].dist
        origin = f"{package.name} {package.version}" if package else "installed"
    probe = getattr(module, "probe", None)
    return f"{origin}: {probe()}" if probe else origin


def check_options(backend: str, given: Iterable[str], known: Collection[str]) -> None:
    for name in set(given).difference(known):
        choices = name_choices(name, [*known, *inspect.getfullargspec(load_engine).kwonlyargs])
        raise UnsupportedError(f"the {backend} backend has no option {name!r}: {choices}")


def failing_on_all_ranks(model: object) -> contextlib.AbstractContextManager[object]:
    """If `model` is a sharded module, an error in the block is raised on each of its ranks."""
    if not hasattr(model, "named_modules"):
        return contextlib.nullcontext()
    from infer_engines.weights.sources import Source

    return Source(model)


def _find_backend(name: str) -> Callable[..., Backend]:
    found = entry_points(group=ENTRY_POINT_GROUP)
    if not found:
        raise BackendUnavailableError("no backend is registered: install swiftlite with `pip install -e .`")
    if name not in found.names:
        raise BackendUnavailableError(f"there is no backend {name!r}: {name_choices(str(name), found.names)}")
    try:
        load: Callable[..., Backend] = found[name].load()
    except ImportError as error:
        raise BackendUnavailableError(f"the {name} backend cannot be imported: {error}") from error
    return load
