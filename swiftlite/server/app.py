"""Puts the routes together, each behind its key, or out of the reach of web pages."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from swiftlite.server.errors import HttpError, error_response, handle_errors
from swiftlite.server.metrics import CONTENT_TYPE, CountRequests, Metrics
from swiftlite.server.models import Model
from swiftlite.server.openai.chat import ChatReply
from swiftlite.server.openai.completions import CompletionReply
from swiftlite.server.openai.generation import Generation
from swiftlite.server.openai.tokenization import Tokenization
from swiftlite.server.origins import Refusal, is_loopback
from swiftlite.server.rpc.routes import Routes
from swiftlite.server.service import Service
from swiftlite.server.settings import Settings

_LINKABLE = ("/health", "/metrics", "/v1/models")


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    metrics = Metrics(service)
    if service.settings.api_key is None or service.settings.hosts.allowed:  # no web page has the key
        app.add_middleware(_CheckOrigin, settings=service.settings)
    app.add_middleware(CountRequests, metrics=metrics)
    handle_errors(app)

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.admission.check_open()
        return {"status": service.state()}

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(await metrics.render(), media_type=CONTENT_TYPE)

    api_key, admin_key = service.settings.api_key, service.settings.admin_key
    for_clients = [_needs_key("API key", api_key, admin_key)] if api_key else []
    app.include_router(_openai_routes(service, metrics), dependencies=for_clients)
    rpc = Routes(service)
    app.include_router(rpc.generation, dependencies=for_clients)
    if admin_key:
        app.include_router(rpc.admin, dependencies=[_needs_key("admin key", admin_key)])
    return app


def _needs_key(name: str, *keys: str | None) -> Any:
    """A dependency of routes that passes a request with any one of `keys`. It runs before the body is read."""

    async def check(request: Request) -> None:
        if not _has_key(request, keys):
            message = f"the {name} is missing or wrong: send it as `Authorization: Bearer KEY`"
            raise HttpError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})

    return Depends(check)


def _has_key(request: Request, keys: Iterable[str | None]) -> bool:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    matches = [secrets.compare_digest(given.strip().encode(), key.encode()) for key in keys if key]
    return scheme.lower() == "bearer" and any(matches)


class _CheckOrigin:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._settings = app, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._check(Request(scope)) if scope["type"] == "http" else None
        app = error_response(HttpError(403, *refusal)) if refusal else self._app
        await app(scope, receive, send)

    def _check(self, request: Request) -> Refusal | None:
        settings, headers = self._settings, request.headers
        if _has_key(request, [settings.api_key, settings.admin_key]):
            return None
        # Programs on other machines may know this one by any name. A page's POST always has an `Origin`.
        any_name = "origin" not in headers and not is_loopback(request.scope["server"][0])
        refusal = None if any_name else settings.hosts.check_host(headers)
        return refusal or settings.hosts.check_page(headers, linkable=request.scope["path"] in _LINKABLE)


def _openai_routes(service: Service, metrics: Metrics) -> APIRouter:
    generation, tokenization, started = Generation(service, metrics), Tokenization(service), int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(generation), contextlib.closing(tokenization):
            yield

    def card(model: Model) -> dict[str, Any]:
        parent = service.models.base.name if model.adapter else None
        described = {"id": model.name, "object": "model", "created": started, "owned_by": "swiftlite"}
        return described | {"parent": parent, "max_model_len": service.engine.max_model_len}

    router = APIRouter(lifespan=lifespan)

    @router.post("/v1/chat/completions")
    async def chat() -> Response:
        return service.admission.admit(partial(generation.answer, ChatReply))

    @router.post("/v1/completions")
    async def complete() -> Response:
        return service.admission.admit(partial(generation.answer, CompletionReply))

    @router.post("/tokenize")
    async def tokenize() -> Response:
        return service.admission.admit(tokenization.tokenize)

    @router.post("/detokenize")
    async def detokenize() -> Response:
        return service.admission.admit(tokenization.detokenize)

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(model) for model in service.models.all().values()]}

    @router.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        return card(service.models.find(name))

    return router
