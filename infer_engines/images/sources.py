"""Gets the bytes of an image file from wherever a request says they are."""

import base64
import binascii
import contextvars
import http.client
import os
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from infer_engines import checks
from infer_engines.errors import InvalidRequestError
from infer_engines.images.access import AllowedMedia, connect_if_public, public_addresses

MAX_FILE_BYTES = 64 * 2**20
DOWNLOAD_SECONDS = 30

Origin = Literal["inline", "path", "url"]

is_wanted = contextvars.ContextVar[Callable[[], bool]]("is_wanted", default=lambda: True)  # what is being read


@dataclass(frozen=True)
class UntrustedURL:
    """It is fetched only from public addresses, and from the hosts that are allowed."""

    url: str
    allowed: AllowedMedia

    def __str__(self) -> str:
        return self.url


def locate(reference: Any) -> tuple[Origin, Any]:
    """Where an image is, without touching a file or the network: the thing itself, a `Path`, or a URL."""
    if isinstance(reference, Mapping):  # as `datasets` stores one, or as OpenAI's API wraps one
        inner = next((reference[key] for key in ("bytes", "path", "url") if reference.get(key) is not None), None)
        if not isinstance(inner, str | bytes | os.PathLike):
            raise checks.refusal("an image that is a dict", "one with bytes, a path or a url", reference)
        reference = inner
    if isinstance(reference, UntrustedURL):
        return "url", reference
    if isinstance(reference, os.PathLike):
        return "path", Path(reference)
    if not isinstance(reference, str):
        return "inline", reference
    scheme = reference[:8].lower()
    if scheme.startswith("data:"):
        return "inline", reference
    if scheme.startswith(("http://", "https://")):
        return "url", reference
    if scheme.startswith("file://"):
        return "path", Path(urllib.request.url2pathname(reference[7:].removeprefix("localhost")))
    return "path", Path(reference)


def file_bytes(reference: Any) -> bytes:
    origin, place = locate(reference)
    if origin == "url":
        return download(place)
    if origin == "path":
        return _read(place)
    if isinstance(place, str):
        return _within_limit(_unpack(place))
    if not isinstance(place, bytes | bytearray | memoryview):
        raise checks.refusal("an image", "a path, a URL, a data URI, bytes or a PIL image", place)
    return _within_limit(bytes(place))


def download(url: str | UntrustedURL, vet: Callable[[str], object] = lambda url: None) -> bytes:
    """`vet` is given the URL and each that it redirects to, and raises to refuse one."""
    result = Future[bytes]()

    def fetch() -> None:
        try:
            result.set_result(_download(url, vet))
        except Exception as error:
            result.set_exception(error)

    # On a thread that can be left behind: nothing interrupts a name's lookup, or a wait for the first byte.
    threading.Thread(
        target=contextvars.copy_context().run, args=[fetch], name="swiftlite-download", daemon=True
    ).start()
    while not wait([result], timeout=0.05).done:
        check_wanted()
    return result.result()


def check_wanted() -> None:
    if not is_wanted.get()():
        raise InvalidRequestError("its request has ended")


def _download(url: str | UntrustedURL, vet: Callable[[str], object]) -> bytes:
    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
            if locate(target := arguments[-1])[0] != "url":
                raise InvalidRequestError("its URL redirects to one that is not HTTP")
            vet(target)
            return super().redirect_request(*arguments)

    vet(str(url))
    guards = [_PublicOnly(url.allowed)] if isinstance(url, UntrustedURL) else []
    deadline, data = time.monotonic() + DOWNLOAD_SECONDS, bytearray()
    try:
        request = urllib.request.Request(str(url), headers={"User-Agent": "swiftlite"})
        with urllib.request.build_opener(Redirects, *guards).open(request, timeout=DOWNLOAD_SECONDS) as response:
            while len(data) <= MAX_FILE_BYTES and (piece := response.read1(2**20)):
                data += piece
                check_wanted()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it takes more than {DOWNLOAD_SECONDS} s")
    except InvalidRequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InvalidRequestError(f"the download failed: {error}") from error
    return _within_limit(bytes(data))


class _PublicOnly(urllib.request.HTTPHandler, urllib.request.HTTPSHandler):
    """It opens the first connection, and that of each redirect."""

    def __init__(self, allowed: AllowedMedia) -> None:
        super().__init__()
        self._allowed = allowed

    def do_open(self, http_class: Any, req: urllib.request.Request, **options: Any) -> http.client.HTTPResponse:
        def guarded(*arguments: Any, **keywords: Any) -> Any:
            connection = http_class(*arguments, **keywords)
            connection._create_connection = connect_if_public  # noqa: SLF001
            return connection

        if self._allowed.has_host_of(req.full_url):
            return super().do_open(http_class, req, **options)
        if (host := urllib.request.Request(req.full_url).host) == req.host:
            return super().do_open(guarded, req, **options)
        target = http_class(host)  # the connection is to the user's own proxy, so only the name can be checked
        public_addresses(target.host, target.port)
        return super().do_open(http_class, req, **options)


def _read(path: Path) -> bytes:
    try:
        path = path.expanduser()
        if not path.is_file():  # a pipe would never end
            raise InvalidRequestError("it is not a file" if path.exists() else "there is no such file")
        with path.open("rb") as file:
            return _within_limit(file.read(MAX_FILE_BYTES + 1))
    except (OSError, RuntimeError) as error:
        raise InvalidRequestError(f"the file cannot be read: {getattr(error, 'strerror', error)}") from error


def _unpack(uri: str) -> bytes:
    header, _, payload = uri.partition(",")
    data = urllib.parse.unquote_to_bytes(payload.encode(errors="replace"))
    try:
        return base64.b64decode(b"".join(data.split()), validate=True) if header.lower().endswith(";base64") else data
    except binascii.Error as error:
        raise InvalidRequestError(f"its data URI is not valid base64: {error}") from None


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_FILE_BYTES:
        raise InvalidRequestError(f"the file is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB")
    return data
