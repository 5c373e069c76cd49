"""Serves the page. Gradio's own `launch` is not used, so there is nothing that could open a public tunnel."""

import json
import re
import socket
from collections.abc import Iterator
from pathlib import Path

import fastapi
import gradio as gr
import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from infer_engines.images.sources import MAX_FILE_BYTES
from swiftlite.app.page import CSS, Page
from swiftlite.app.records import is_upload
from swiftlite.server.origins import HostPolicy

MAX_EVENT_BYTES = 16 * 2**20

_EVENT = "/gradio_api/queue/join"
_FILE = "/gradio_api/file="
_PAGE = re.compile(r"/(config|theme\.css|favicon\.ico|manifest\.json|(assets|static|svelte)/.+)?")
_CALLS = re.compile(r"/gradio_api/(queue/data|heartbeat/[^/]+|upload|upload_progress|info|app_id)")
# Should anything get past the escaping, the browser still asks no other host.
_POLICY = (
    "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; form-action 'self'; object-src 'none'; "
    "frame-ancestors 'self'"  # no other site may show the page, and trick its user into a click
)


class Server(uvicorn.Server):
    def __init__(self, page: Page, uploads: Path, hosts: HostPolicy) -> None:
        app = gr.mount_gradio_app(
            fastapi.FastAPI(openapi_url=None),
            page.blocks,
            "",
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            css=CSS,
            footer_links=[],
            max_file_size=MAX_FILE_BYTES,
            run_history=False,
            ssr_mode=False,
            enable_monitoring=False,
            mcp_server=False,
        )
        guard = Guard(app, uploads, hosts)
        config = uvicorn.Config(guard, ws="none", log_level="warning", timeout_graceful_shutdown=5)
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):  # an open tab never hangs up by itself
            connection.transport.abort()
        await super().shutdown(sockets)


class Guard:
    """Checks each request, since Gradio answers other sites, fetches any URL, and has many more routes."""

    def __init__(self, app: ASGIApp, uploads: Path, hosts: HostPolicy) -> None:
        self._app, self._hosts = app, hosts
        self._uploads = uploads.resolve()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message)["Content-Security-Policy"] = _POLICY
                MutableHeaders(scope=message)["X-DNS-Prefetch-Control"] = "off"  # of the links in an answer
            await send(message)

        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        path, headers, app = scope["path"], Headers(scope=scope), self._app
        if refusal := self._hosts.check_host(headers) or self._hosts.check_page(headers, linkable=path == "/"):
            app = PlainTextResponse(refusal.message, 403)
        elif path == _EVENT:
            try:
                app = await self._event(Request(scope, receive))
            except ClientDisconnect:
                return None
        elif path.startswith(_FILE):
            app = app if is_upload(path.removeprefix(_FILE), self._uploads) else _NOT_UPLOADED
        elif _PAGE.fullmatch(path):
            scope = {**scope, "query_string": b""}  # which could name a saved state to read
        elif not _CALLS.fullmatch(path):
            app = PlainTextResponse("There is no such page.", 404)
        return await app(scope, receive, send_with_policy)

    async def _event(self, request: Request) -> ASGIApp:
        """The app that answers it. Gradio opens each object with a `path` in an event, whatever its component."""
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > MAX_EVENT_BYTES:
                return PlainTextResponse(f"The message is over the limit of {MAX_EVENT_BYTES // 2**20} MiB.", 413)
        try:
            if not all(is_upload(name, self._uploads) for name in _paths(json.loads(body))):
                return _NOT_UPLOADED
        except (ValueError, RecursionError):
            return PlainTextResponse("The event is not JSON.", 400)
        unread: list[Message] = [{"type": "http.request", "body": bytes(body)}]

        async def replay() -> Message:
            return unread.pop() if unread else await request.receive()

        return lambda scope, receive, send: self._app(scope, replay, send)


_NOT_UPLOADED = PlainTextResponse("Only files that were uploaded can be used.", 403)


def _paths(value: object) -> Iterator[object]:
    if isinstance(value, dict):
        if "path" in value:
            yield value["path"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _paths(item)
