"""Keeps the environment's settings from Gradio."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def private_gradio() -> Iterator[Path]:
    """Enter it before Gradio is imported. It gives the folder of uploads, which goes when the block ends."""
    before = _take_settings()
    with tempfile.TemporaryDirectory(prefix="swiftlite-app-", ignore_cleanup_errors=True) as name:
        uploads = Path(name).resolve()
        os.environ.update(GRADIO_TEMP_DIR=str(uploads), GRADIO_ANALYTICS_ENABLED="False")
        try:
            yield uploads
        finally:
            _take_settings()
            os.environ.update(before)


def _take_settings() -> dict[str, str]:
    """They can turn on reporting, further servers, an editor of the code, and folders for clients to read."""
    return {name: os.environ.pop(name) for name in list(os.environ) if name.startswith("GRADIO_")}
