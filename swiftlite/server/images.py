"""Which images a client may name. Without the operator's leave, the server opens no file and no URL for it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

from infer_engines.errors import InvalidRequestError
from infer_engines.images.access import AllowedMedia, file_under
from infer_engines.images.references import has_images, map_images
from infer_engines.images.sources import download, file_bytes, locate
from infer_engines.requests import InferRequest

_POLL_SECONDS = 0.1


class ImagePolicy(AllowedMedia):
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
        if not self.has_host_of(url):
            raise InvalidRequestError(
                "its URL is, or redirects to, a host outside --allowed_media_domains: send a data URI"
            )

    def _allowed_file(self, path: Path) -> Path:
        if (file := file_under(self.folder, path)) is None:
            raise InvalidRequestError("it is not under --allowed_local_media_path: send a data URI")
        return file
