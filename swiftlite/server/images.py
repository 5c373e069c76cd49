"""Which images a client may name. Without the operator's leave, the server opens no file and no URL for it."""

import os
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError
from infer_engines.images.references import has_images, map_images
from infer_engines.images.sources import download, file_bytes, locate
from infer_engines.requests import InferRequest

# Narrow on purpose: URL parsers disagree about where the host is once there is an @, a backslash or an escape.
_HOST = r"(?P<host>[a-z0-9._-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?"
_URL = re.compile(rf"(?P<scheme>https?)://{_HOST}(?:[/?#]|\Z)", re.ASCII | re.IGNORECASE)
_USUAL_PORTS = {"http": 80, "https": 443}
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class ImagePolicy:
    hosts: tuple[str, ...] = ()  # each a name or an address, with a port unless that is the scheme's usual one
    folder: Path | None = None

    def __post_init__(self) -> None:
        for host in self.hosts:
            if not re.fullmatch(_HOST, host.lower()):
                raise InvalidRequestError(f"an allowed host is HOST or HOST:PORT, not {host!r}")
        if self.folder is not None and not self.folder.is_dir():
            raise InvalidRequestError(f"there is no folder {self.folder} to allow images from")

    def admit(self, request: InferRequest, check_open: Callable[[], object]) -> InferRequest:
        """The request with every image inline. It may wait for the network, until `check_open` raises."""
        return map_images(request, partial(self._fetch_while_open, check_open)) if has_images(request) else request

    def fetch(self, reference: Any) -> Any:
        origin, place = locate(reference)
        if origin == "inline":
            return place
        try:
            return download(place, self._vet) if origin == "url" else file_bytes(self._allowed_file(place))
        except InvalidRequestError as error:
            raise InvalidRequestError(f"the image {str(place)[:200]!r} was not read: {error}") from None

    def _fetch_while_open(self, check_open: Callable[[], object], reference: Any) -> Any:
        """On a daemon thread, since a download cannot be interrupted and Python would wait for any other at exit."""
        if locate(reference)[0] == "inline":
            return self.fetch(reference)
        fetched: Future[Any] = Future()

        def fetch() -> None:
            try:
                fetched.set_result(self.fetch(reference))
            except BaseException as error:
                fetched.set_exception(error)

        threading.Thread(target=fetch, name="swiftlite-download", daemon=True).start()
        while not wait([fetched], _POLL_SECONDS).done:
            check_open()
        return fetched.result()

    def _vet(self, url: str) -> None:
        if match := _URL.match(url):
            host, usual = match["host"].lower(), _USUAL_PORTS[match["scheme"].lower()]
            port = int(match["port"] or usual)
            if {f"{host}:{port}", host if port == usual else None}.intersection(map(str.lower, self.hosts)):
                return
        raise InvalidRequestError(
            "its URL is, or redirects to, a host outside --allowed_media_domains: send a data URI"
        )

    def _allowed_file(self, path: Path) -> Path:
        """The refusal is the same whether the file exists or not."""
        if self.folder is not None:
            folder = self.folder.resolve()
            try:
                real = Path(os.path.realpath(folder / path))
            except (OSError, ValueError):
                raise InvalidRequestError("it is not a valid path") from None
            # At a loop of links `realpath` gives up, and may leave the links after it unresolved.
            if real.is_relative_to(folder) and os.path.realpath(real) == str(real):
                return real
        raise InvalidRequestError("it is not under --allowed_local_media_path: send a data URI")
