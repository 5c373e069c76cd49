"""`load_engine(url, backend="remote")`."""

import os
import tempfile

import torch

from infer_engines import checks, devices
from infer_engines.backends.base import ModelRequest
from infer_engines.backends.remote.backend import RemoteBackend
from infer_engines.backends.remote.core import RemoteCore
from infer_engines.backends.remote.http import HttpLink
from infer_engines.backends.remote.transport import FORMAT, MAX_TIMEOUT, Link, LinkError, Message
from infer_engines.backends.remote.weight_writer import Route
from infer_engines.errors import BackendUnavailableError, InvalidRequestError, UnsupportedError
from infer_engines.models.serialization import ModelDescription, model_from
from infer_engines.weights.transfer import broadcast
from infer_engines.weights.transfer.serialization import MAX_BUCKET_BYTES, dtype_named


def load(
    request: ModelRequest,
    *,
    api_key: str | None = None,
    admin_key: str | None = None,
    timeout: float = 120.0,
    transport: str = "http",
    bucket_bytes: int = 16 << 20,  # from 32 MiB on, malloc maps each buffer anew
) -> RemoteCore:
    if not isinstance(request.model, str | os.PathLike):
        raise InvalidRequestError("the remote backend takes a server's URL: send it a module with update_weights")
    if request.share_weights:
        raise UnsupportedError("the remote backend keeps its own weights, so it refuses share_weights=True")
    timeout = checks.number("timeout", timeout, low=0.2, high=MAX_TIMEOUT)
    route = _route(transport, request.device, checks.integer("bucket_bytes", bucket_bytes, 1, MAX_BUCKET_BYTES))
    return connect(HttpLink(os.fspath(request.model), api_key, admin_key, timeout), route, request)


def probe() -> str:
    return "what the server's backend can do, over HTTP to swift deploy"


def connect(link: Link, route: Route, request: ModelRequest) -> RemoteCore:
    host = _greet(link)
    model = ModelDescription(**_as_requested(host["model"], request))
    scratch = tempfile.TemporaryDirectory(prefix="swiftlite-")
    try:
        backend = RemoteBackend(link, route, host, *model_from(model, request, scratch.name), scratch)
    except BaseException:
        scratch.cleanup()
        raise
    return RemoteCore(backend)


def _greet(link: Link) -> Message:
    try:
        host = link.call("engine/describe")
    except LinkError as error:
        raise BackendUnavailableError(str(error)) from None
    except UnsupportedError:
        raise BackendUnavailableError(f"the server at {link.place} is not swift deploy") from None
    if host.get("format") != FORMAT:
        raise BackendUnavailableError(
            f"the server at {link.place} speaks format {host.get('format')} and we speak {FORMAT}: "
            "install the same release of swiftlite on both"
        )
    link.instance = host["instance"]
    if link.may_administer:  # now, and not after the first training step
        try:
            link.call("admin/layout")
        except UnsupportedError:
            raise UnsupportedError(f"the server at {link.place} takes no admin_key: give it --admin_key") from None
    return host


def _as_requested(model: Message, request: ModelRequest) -> Message:
    dtype, context = dtype_named(model["dtype"]), model["max_model_len"]
    if devices.parse_dtype(request.dtype) not in (None, dtype):
        raise UnsupportedError(f"the remote backend cannot set dtype={request.dtype!r}: the server runs in {dtype}")
    if (request.max_model_len or 0) > context:
        raise InvalidRequestError(f"max_model_len={request.max_model_len} is past the server's {context}")
    return {**model, "max_model_len": request.max_model_len or context}


def _route(transport: str, device: str | torch.device, bucket_bytes: int) -> Route:
    checks.one_of("transport", transport, ["http", *broadcast.DEVICE_KINDS])
    collective = None if transport == "http" else transport
    place = broadcast.device_for(collective, device, "trainer") if collective else torch.device("cpu")
    if device != "auto" and devices.resolve_device(device) != place:
        raise UnsupportedError(
            f"on the remote backend device={str(device)!r} is where buckets of weights lie, which for "
            f"transport={transport!r} is the CPU: the server's own is set by its --device"
        )
    return Route(collective, place, bucket_bytes)
