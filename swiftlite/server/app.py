"""Puts the routes together, each behind its key."""

import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response

from swiftlite.server.errors import HttpError, handle_errors
from swiftlite.server.metrics import CONTENT_TYPE, CountRequests, Metrics
from swiftlite.server.models import Model
from swiftlite.server.openai.chat import ChatReply
from swiftlite.server.openai.completions import CompletionReply
from swiftlite.server.openai.generation import Generation
from swiftlite.server.rpc.routes import Routes
from swiftlite.server.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    metrics = Metrics(service)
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
    for_clients = [_needs_key("API key", *filter(None, [api_key, admin_key]))] if api_key else []
    app.include_router(_openai_routes(service, metrics), dependencies=for_clients)
    rpc = Routes(service)
    app.include_router(rpc.generation, dependencies=for_clients)
    if admin_key:
        app.include_router(rpc.admin, dependencies=[_needs_key("admin key", admin_key)])
    return app


def _needs_key(name: str, *keys: str) -> Any:
    """A dependency of routes that passes a request with any one of `keys`. It runs before the body is read."""

    async def check(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        matches = [secrets.compare_digest(given.strip().encode(), key.encode()) for key in keys]
        if scheme.lower() != "bearer" or not any(matches):
            message = f"the {name} is missing or wrong: send it as `Authorization: Bearer KEY`"
            raise HttpError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})

    return Depends(check)


def _openai_routes(service: Service, metrics: Metrics) -> APIRouter:
    generation, started = Generation(service, metrics), int(time.time())

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(generation):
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

    @router.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [card(model) for model in service.models.all().values()]}

    @router.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> dict[str, Any]:
        return card(service.models.find(name))

    return router
