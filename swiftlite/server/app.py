"""Puts the routes together, each behind its key."""

import importlib.util

from fastapi import FastAPI

from swiftlite.server.errors import handle_errors
from swiftlite.server.keys import needs_key
from swiftlite.server.service import Service


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    handle_errors(app)
    api_key, admin_key = service.settings.api_key, service.settings.admin_key
    for_clients = [needs_key("API key", *filter(None, [api_key, admin_key]))] if api_key else []

    @app.get("/health")
    async def health() -> dict[str, str]:
        service.gate.check_open()
        return {"status": "ok"}

    if importlib.util.find_spec("swiftlite.server.control"):
        control = importlib.import_module("swiftlite.server.control")
        if hasattr(control, "routers"):
            generation, admin = control.routers(service)
            app.include_router(generation, dependencies=for_clients)
            if admin_key:
                app.include_router(admin, dependencies=[needs_key("admin key", admin_key)])
    return app
