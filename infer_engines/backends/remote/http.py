"""A `Link` to `swift deploy`. Each call has a connection of its own, so any thread may make one."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import time
import urllib.parse
from collections.abc import Iterator

from infer_engines.backends.remote.transport import Backoff, BusyError, LinkError, Message, error_from
from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError

HEARTBEAT_HEADER = "Swiftlite-Heartbeat"
INSTANCE_HEADER = "Swiftlite-Instance"

_BEATS_A_TIMEOUT = 4
_PIECE_BYTES = 1 << 20  # a socket's time-out covers one whole send, and a bucket may take longer than that
_ERROR_BYTES = 1 << 16


class HttpLink:
    def __init__(self, url: str, api_key: str | None, admin_key: str | None, timeout: float) -> None:
        for name, key in (("api_key", api_key), ("admin_key", admin_key)):
            if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
                raise InvalidRequestError(f"{name} must be printable ASCII with no spaces, and not empty")
        self._url = parts = _parse(url)
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self.place = f"{parts.scheme}://{parts.netloc}{self._root}"
        self.host_name = parts.hostname or ""
        self.timeout = timeout
        self.may_administer = admin_key is not None
        self.instance: str | None = None
        self._keys = {"api_key": api_key, "admin_key": admin_key}
        self._key_names = {"engine": "admin_key" if admin_key and not api_key else "api_key", "admin": "admin_key"}
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._open: set[_Answer] = set()
        self._closed = False

    def call(self, operation: str, message: Message | bytes | None = None, *, patient: bool = True) -> Message:
        with contextlib.closing(self.watch(operation, message, patient=patient)) as answer:
            return answer.read()

    def watch(self, operation: str, message: Message | bytes | None = None, *, patient: bool = True) -> "_Answer":
        backoff = Backoff(self.timeout)
        while True:
            try:
                return self._request(operation, {} if message is None else message)
            except BusyError as error:
                if not patient:
                    raise
                backoff.refused(error)
                time.sleep(backoff.seconds_left)

    def close(self) -> None:
        self._closed = True
        for answer in list(self._open):
            answer.close()

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except SwiftliteError:
            raise
        except (OSError, ValueError, AttributeError, http.client.HTTPException) as error:
            if self._closed:  # `http.client` fails in any of these ways when another thread closes its socket
                raise LinkError("the engine is closed") from None
            if isinstance(error, TimeoutError):
                raise LinkError(f"the server at {self.place} was silent for timeout={self.timeout:g} s") from None
            raise LinkError(f"the connection to the server at {self.place} failed: {error}") from None

    def _request(self, operation: str, message: Message | bytes) -> "_Answer":
        headers = {"Connection": "close", HEARTBEAT_HEADER: str(self.timeout / _BEATS_A_TIMEOUT)}
        key_name = self._key_names[operation.partition("/")[0]]
        if key := self._keys[key_name]:
            headers["Authorization"] = f"Bearer {key}"
        if self.instance:
            headers[INSTANCE_HEADER] = self.instance
        body = message if isinstance(message, bytes) else json.dumps(message, separators=(",", ":")).encode()
        headers["Content-Type"] = "application/octet-stream" if body is message else "application/json"
        headers["Content-Length"] = str(len(body))
        answer = _Answer(self, self._open)
        try:
            with self.failures():
                connection = self._connect()
                answer.attach(connection.sock)
                if self._closed:
                    raise LinkError("the engine is closed")
                with contextlib.suppress(ConnectionError):  # it may have refused us without reading on
                    connection.request("POST", f"{self._root}/{operation}", _pieces(body), headers)
                answer.response = response = connection.getresponse()
                if response.status != http.HTTPStatus.OK:
                    raise self._refusal(response, key_name)
        except BaseException:
            answer.close()
            raise
        return answer

    def _connect(self) -> http.client.HTTPConnection:
        connection = (
            http.client.HTTPSConnection(self._url.netloc, timeout=self.timeout, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(self._url.netloc, timeout=self.timeout)
        )
        connection.connect()
        return connection

    def _refusal(self, response: http.client.HTTPResponse, key_name: str) -> SwiftliteError:
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            return InvalidRequestError(
                f"the key is missing or wrong: pass the --{key_name} of the server at {self.place} as {key_name}="
            )
        answered = f"the server at {self.place} answered {response.status} {response.reason}"
        try:
            error = error_from(json.loads(response.read(_ERROR_BYTES))["error"])
        except (ValueError, LookupError, TypeError, AttributeError):  # a proxy's, or another program's
            error = EngineError(answered)
        return BusyError(str(error)) if response.status == http.HTTPStatus.TOO_MANY_REQUESTS else error


class _Answer:
    """Lines of JSON. An empty one is a heartbeat."""

    def __init__(self, link: HttpLink, registry: set["_Answer"]) -> None:
        self.address = ""
        self.response: http.client.HTTPResponse | None = None
        self._link = link
        self._registry = registry
        self._socket: socket.socket | None = None

    def attach(self, connected: socket.socket) -> None:
        self._socket, self.address = connected, connected.getsockname()[0]
        self._registry.add(self)

    def read(self) -> Message:
        assert self.response is not None
        with self._link.failures():
            while (line := self.response.readline()) == b"\n":
                pass
            if not line.endswith(b"\n"):
                raise ConnectionError("it ended before the answer did")
            if not isinstance(message := json.loads(line), dict):
                raise ValueError("the answer is not a JSON object")
        if "error" in message:
            raise error_from(message["error"])
        return message

    def close(self) -> None:
        self._registry.discard(self)
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
            self._socket.close()
        if self.response is not None:
            with contextlib.suppress(AttributeError, ValueError):  # that thread has closed it just now
                self.response.close()


def _parse(url: str) -> urllib.parse.SplitResult:
    if "://" in url and ("@" in url or "?" in url):  # not repeated here, since it may hold a secret
        raise InvalidRequestError("a server's URL takes no user, password or query: pass api_key= or admin_key=")
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise InvalidRequestError(
        f"cannot load the model {url!r}: the remote backend takes a server's URL, such as http://127.0.0.1:8000"
    )


def _pieces(body: bytes) -> Iterator[memoryview]:
    return (memoryview(body)[start : start + _PIECE_BYTES] for start in range(0, len(body), _PIECE_BYTES))
