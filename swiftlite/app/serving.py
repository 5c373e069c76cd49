"""Serves the page. Gradio's own `launch` is not used, so there is nothing that could open a public tunnel."""

import socket
from pathlib import Path

import fastapi
import gradio as gr
import uvicorn

from infer_engines.images.sources import MAX_FILE_BYTES
from swiftlite.app.page import CSS, Page
from swiftlite.app.server import Guard


class Server(uvicorn.Server):
    def __init__(self, page: Page, uploads: Path) -> None:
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
        config = uvicorn.Config(Guard(app, uploads), ws="none", log_level="warning", timeout_graceful_shutdown=5)
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for connection in list(self.server_state.connections):  # an open tab never hangs up by itself
            connection.transport.abort()
        await super().shutdown(sockets)
