"""How a client reaches `swift deploy`. Each call has a connection of its own, so any thread may make one."""

import contextlib
import http.client
import json
import re
import socket
import ssl
import time
import urllib.parse
from collections.abc import Iterator
from functools import partial

from infer_engines.backends.remote.backoff import Backoff
from infer_engines.backends.remote.errors import BusyError, ErrorReply, TransportError
from infer_engines.backends.remote.messages import FORMAT, Operation, ReplyT, Request, RequestT
from infer_engines.errors import EngineError, InvalidRequestError, SwiftliteError

FORMAT_HEADER = "Swiftlite-Format"
HEARTBEAT_HEADER = "Swiftlite-Heartbeat"
INSTANCE_HEADER = "Swiftlite-Instance"

_BEATS_A_TIMEOUT = 4
_PIECE_BYTES = 1 << 20  # a socket's time-out covers one whole send, and a bucket may take longer than that
_ERROR_BYTES = 1 << 16

_to_json = json.JSONEncoder(separators=(",", ":")).encode  # unlike pydantic's, it takes a string with a lone surrogate


class HttpTransport:
    def __init__(self, url: str, api_key: str | None, admin_key: str | None, timeout: float) -> None:
        for name, key in (("api_key", api_key), ("admin_key", admin_key)):
            if key is not None and not (isinstance(key, str) and re.fullmatch("[!-~]+", key)):
                raise InvalidRequestError(f"{name} must be printable ASCII with no spaces, and not empty")
        parts = _parse(url)
        self._root = parts.path.rstrip("/").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{self._root}"
        self.timeout = timeout
        self.may_administer = admin_key is not None
        self.server_id: str | None = None  # once set, a server that has restarted refuses us
        self.open_streams: set[ReplyStream] = set()
        self._keys = {"api_key": api_key, "admin_key": admin_key}
        self._key_names = {"engine": "admin_key" if admin_key and not api_key else "api_key", "admin": "admin_key"}
        self._new_connection = partial(http.client.HTTPConnection, parts.netloc)
        if parts.scheme == "https":
            tls = ssl.create_default_context()
            self._new_connection = partial(http.client.HTTPSConnection, parts.netloc, context=tls)
        self._closed = False

    def call(self, operation: Operation[RequestT, ReplyT], request: RequestT, *, retry: bool = True) -> ReplyT:
        """With `retry` it waits out a `BusyError`, for `timeout` at most."""
        stream = ReplyStream(self)
        try:
            return self.open(operation, request, stream, retry=retry)[0]
        finally:
            stream.close()

    def open(
        self,
        operation: Operation[RequestT, ReplyT],
        request: RequestT,
        stream: "ReplyStream | None" = None,
        *,
        retry: bool = True,
    ) -> tuple[ReplyT, "ReplyStream"]:
        """The first reply, and the stream of those that follow. A caller that brings it can always close it."""
        backoff, stream = Backoff(self.timeout), stream or ReplyStream(self)
        while True:
            try:
                self._post(operation.path, request, stream)
                return stream.read(operation.reply), stream
            except BaseException as error:
                stream.close()
                if not (retry and isinstance(error, BusyError)):
                    raise
                backoff.refused(error)
            time.sleep(backoff.seconds_left)

    def close(self) -> None:
        self._closed = True
        for stream in list(self.open_streams):
            stream.close()

    @contextlib.contextmanager
    def failures(self) -> Iterator[None]:
        try:
            yield
        except SwiftliteError:
            raise
        except (OSError, ValueError, AttributeError, http.client.HTTPException) as error:
            if self._closed:  # `http.client` fails in any of these ways when another thread closes its socket
                raise TransportError("the engine is closed") from None
            if isinstance(error, TimeoutError):
                raise TransportError(f"the server at {self.url} was silent for timeout={self.timeout:g} s") from None
            raise TransportError(f"the connection to the server at {self.url} failed: {error}") from None

    def _post(self, path: str, request: Request | bytes, stream: "ReplyStream") -> None:
        body = request if isinstance(request, bytes) else _body_of(request)
        headers = {
            "Connection": "close",
            "Content-Type": "application/octet-stream" if body is request else "application/json",
            "Content-Length": str(len(body)),
            FORMAT_HEADER: str(FORMAT),
            HEARTBEAT_HEADER: str(self.timeout / _BEATS_A_TIMEOUT),
        }
        key_name = self._key_names[path.partition("/")[0]]
        if key := self._keys[key_name]:
            headers["Authorization"] = f"Bearer {key}"
        if self.server_id:
            headers[INSTANCE_HEADER] = self.server_id
        with self.failures():
            connection = self._new_connection(timeout=self.timeout)
            connection.connect()
            stream.attach(connection.sock)
            if self._closed:
                raise TransportError("the engine is closed")
            with contextlib.suppress(ConnectionError):  # it may have refused us without reading on
                connection.request("POST", f"{self._root}/{path}", _pieces(body), headers)
            stream.response = response = connection.getresponse()
            if response.status != http.HTTPStatus.OK:
                raise self._refusal(response, key_name)

    def _refusal(self, response: http.client.HTTPResponse, key_name: str) -> SwiftliteError:
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            return InvalidRequestError(
                f"the key is missing or wrong: pass the --{key_name} of the server at {self.url} as {key_name}="
            )
        try:
            error = _error_in(response.read(_ERROR_BYTES))
        except ValueError:  # a proxy's, or another program's
            error = EngineError(f"the server at {self.url} answered {response.status} {response.reason}")
        return BusyError(str(error)) if response.status == http.HTTPStatus.TOO_MANY_REQUESTS else error


class ReplyStream:
    """Lines of JSON, where an empty one is a heartbeat. Closing it, from any thread, ends the work it reports on."""

    def __init__(self, transport: HttpTransport) -> None:
        self.address = ""  # ours, on the way to the server
        self.response: http.client.HTTPResponse | None = None
        self._transport = transport
        self._socket: socket.socket | None = None

    def attach(self, connected: socket.socket) -> None:
        self._socket, self.address = connected, connected.getsockname()[0]
        self._transport.open_streams.add(self)

    def read(self, kind: type[ReplyT]) -> ReplyT:
        assert self.response is not None
        with self._transport.failures():
            while (line := self.response.readline()) == b"\n":
                pass
            if not line.endswith(b"\n"):
                raise ConnectionError("it ended before the reply did")
            if line.startswith(b'{"error":'):
                raise _error_in(line)
            return kind.model_validate_json(line)

    def close(self) -> None:
        self._transport.open_streams.discard(self)
        if self._socket is not None:
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)  # wakes a thread that is reading
            self._socket.close()
        if self.response is not None:
            with contextlib.suppress(AttributeError, ValueError):  # that thread has closed it just now
                self.response.close()


def _body_of(request: Request) -> bytes:
    try:
        return _to_json(request.model_dump()).encode()
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt | SystemExit):  # pydantic wraps all that a serializer raises
            raise error.__cause__ from None
        raise


def _error_in(body: bytes) -> SwiftliteError:
    return ErrorReply.model_validate(json.loads(body)).error.exception()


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
