"""`load_engine(url, backend="remote")`."""

import os
from dataclasses import replace

import torch

from infer_engines import __version__, checks, devices
from infer_engines.backends.base import ModelRequest
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.core import RemoteBackend, RemoteCore
from infer_engines.backends.remote.errors import TransportError
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.errors import BackendUnavailableError, InvalidRequestError, UnsupportedError
from infer_engines.models.serialization import ModelDescription
from infer_engines.weights.transfer import broadcast
from infer_engines.weights.transfer.buckets import BUCKET_BYTES
from infer_engines.weights.transfer.sender import BroadcastOptions, Sender
from infer_engines.weights.transfer.serialization import MAX_BUCKET_BYTES, dtype_named


def load(
    request: ModelRequest,
    *,
    api_key: str | None = None,
    admin_key: str | None = None,
    timeout: float = 120.0,
    transport: str = "http",
    bucket_bytes: int = BUCKET_BYTES,
    shared_memory: bool = True,
    deterministic: bool = False,
    draft_model: str | None = None,
    num_speculative_tokens: int | None = None,
) -> RemoteCore:
    if not isinstance(request.model, str | os.PathLike):
        raise InvalidRequestError("the remote backend takes a server's URL: send it a module with update_weights")
    if request.share_weights:
        raise UnsupportedError("the remote backend keeps its own weights, so it refuses share_weights=True")
    timeout = checks.number("timeout", timeout, low=0.2, high=messages.MAX_TIMEOUT)
    sender = Sender(
        checks.integer("bucket_bytes", bucket_bytes, 1, MAX_BUCKET_BYTES),
        _broadcast_options(transport, request.device, timeout),
        shares_memory=checks.flag("shared_memory", shared_memory),
    )
    http = HttpTransport(os.fspath(request.model), api_key, admin_key, timeout)
    server = _handshake(http)
    server.model = _as_requested(server.model, request)
    _check_features(
        server, deterministic=deterministic, draft_model=draft_model, num_speculative_tokens=num_speculative_tokens
    )
    core = RemoteCore(RemoteBackend(http, server, request, sender))
    core.features = server.features
    core.merge_lora = server.merge_lora if request.merge_lora is None else request.merge_lora
    return core


def probe() -> str:
    return "what the server's backend can do, over HTTP to swift deploy"


def _handshake(transport: HttpTransport) -> messages.Description:
    try:
        server = transport.call(messages.GREET, messages.Request())
        if server.format != messages.FORMAT:
            ours = messages.Greeting(format=messages.FORMAT, version=__version__)
            raise BackendUnavailableError(messages.format_mismatch(ours, server))
        transport.server_id = server.instance
        description = transport.call(messages.DESCRIBE, messages.Request())
    except TransportError as error:
        raise BackendUnavailableError(str(error)) from None
    except UnsupportedError:
        raise BackendUnavailableError(f"the server at {transport.url} is not swift deploy") from None
    if transport.may_administer:  # now, and not after the first training step
        try:
            transport.call(messages.LAYOUT, messages.Request())
        except UnsupportedError:
            raise UnsupportedError(f"the server at {transport.url} takes no admin_key: give it --admin_key") from None
    return description


def _as_requested(model: ModelDescription, request: ModelRequest) -> ModelDescription:
    dtype, context = dtype_named(model.dtype), model.max_model_len
    if devices.parse_dtype(request.dtype) not in (None, dtype):
        raise UnsupportedError(f"the remote backend cannot set dtype={request.dtype!r}: the server runs in {dtype}")
    if (request.max_model_len or 0) > context:
        raise InvalidRequestError(f"max_model_len={request.max_model_len} is past the server's {context}")
    return replace(model, max_model_len=request.max_model_len or context)


def _check_features(server: messages.Description, **asked: object) -> None:
    for name, value in messages.shown_to_clients({name: value for name, value in asked.items() if value}).items():
        if (theirs := server.features.get(name)) != value:
            state = f"was started without --{name}" if theirs is None else f"runs with --{name} {theirs}"
            raise UnsupportedError(f"the remote backend cannot set {name}={asked[name]!r}: the server {state}")


def _broadcast_options(transport: str, device: str | torch.device, timeout: float) -> BroadcastOptions | None:
    checks.one_of("transport", transport, ["http", *broadcast.DEVICE_KINDS])
    collective = transport if transport in broadcast.DEVICE_KINDS else None
    place = broadcast.device_for(collective, device, "trainer") if collective else torch.device("cpu")
    if device != "auto" and devices.resolve_device(device) != place:
        raise UnsupportedError(
            f"on the remote backend device={str(device)!r} is where buckets of weights lie, which for "
            f"transport={transport!r} is the CPU: the server's own is set by its --device"
        )
    return BroadcastOptions(collective, timeout, place) if collective else None
