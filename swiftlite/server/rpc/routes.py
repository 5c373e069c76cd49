"""Each of the host's operations as a POST to its name."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response

from infer_engines import checks
from infer_engines.backends.remote.http import INSTANCE_HEADER
from infer_engines.backends.remote.transport import GoneError, Message
from swiftlite.server.bodies import body_pieces, read_json
from swiftlite.server.errors import HttpError
from swiftlite.server.rpc.operations import Host
from swiftlite.server.rpc.sessions import endings_in
from swiftlite.server.rpc.slots import Slots
from swiftlite.server.rpc.stream_writer import Outlet
from swiftlite.server.rpc.streams import Answer, Feed, encode, heartbeat_of
from swiftlite.server.service import Service

_THREADS = 32


class Routes:
    def __init__(self, service: Service) -> None:
        self._service, self._gate, self._body_limit = service, service.gate, service.settings.max_body_bytes
        saved = {name: model.adapter for name, model in service.models.all().items() if model.adapter}
        self._host = Host(service.engine, service.models.base.name, self._body_limit, saved)
        self._slots: dict[str, Slots] = {}  # by session
        # Buckets have threads of their own: any number of other calls may be waiting for their update to end.
        self._threads = {
            kind: ThreadPoolExecutor(_THREADS, "swiftlite-control") for kind in ("engine", "admin", "bucket")
        }

    def router(self, kind: str, **endpoints: Callable[..., Awaitable[Response]]) -> APIRouter:
        @contextlib.asynccontextmanager
        async def lifespan(app: FastAPI) -> AsyncIterator[None]:
            yield
            for threads in self._threads.values():
                threads.shutdown(wait=False, cancel_futures=True)

        router = APIRouter(prefix=f"/{kind}", dependencies=[Depends(self._check_instance)], lifespan=lifespan)
        plain = {name.partition("/")[2]: self._endpoint(name) for name in self._host.calls if name.startswith(kind)}
        for name, endpoint in (plain | endpoints).items():
            router.post(f"/{name}")(endpoint)
        return router

    async def session(self, request: Request) -> Response:
        await self._message(request)
        self._gate.check_open()
        slots = Slots(self._gate)

        @contextlib.contextmanager
        def opened() -> Iterator[Outlet]:
            with contextlib.closing(self._host.open_session()) as session:
                self._slots[session.id] = slots
                try:
                    yield session
                finally:
                    del self._slots[session.id]
                    slots.release(len(slots))

        def check() -> None:
            if not slots:  # a server that is draining lets its jobs finish
                self._gate.check_open()

        return Feed(self._host, heartbeat_of(request), opened(), check, lambda sent: slots.release(endings_in(sent)))

    async def submit(self, request: Request) -> Response:
        message = await self._message(request)

        async def admit() -> bytes:
            jobs = checks.sized("jobs", message.get("jobs"), self._body_limit)
            if (slots := self._slots.get(checks.label("session", message.get("session")))) is None:
                raise GoneError("the server has ended the session")
            taken = slots.take(len(jobs))
            try:
                return await self._run(
                    "engine", partial(self._host.call, "engine/submit", message | {"jobs": jobs[:taken]})
                )
            except BaseException:
                slots.release(taken)
                raise

        return Answer(self._host, heartbeat_of(request), admit)

    async def update(self, request: Request) -> Response:
        terms, address = await self._message(request), request.scope["server"][0]
        self._gate.check_open()
        self._service.models.check_adapter_name(terms.get("adapter"))

        @contextlib.contextmanager
        def opened() -> Iterator[Outlet]:
            with contextlib.closing(self._host.open_update(terms, address)) as outlet:
                yield outlet

        return Feed(self._host, heartbeat_of(request), opened(), self._gate.check_open)

    async def bucket(self, request: Request, update: str) -> Response:
        packed = await self._bytes(request)
        return self._answer(request, "bucket", lambda: self._host.update(update).hand_over(packed))

    async def upload(self, request: Request) -> Response:
        return self._answer(request, "admin", partial(self._host.upload, await self._bytes(request)))

    def _endpoint(self, operation: str) -> Callable[[Request], Awaitable[Response]]:
        threads = "bucket" if operation in ("admin/announce", "admin/commit") else operation.partition("/")[0]

        async def endpoint(request: Request) -> Response:
            return self._answer(request, threads, partial(self._host.call, operation, await self._message(request)))

        return endpoint

    def _answer(self, request: Request, threads: str, work: Callable[[], Message | None]) -> Response:
        return Answer(self._host, heartbeat_of(request), partial(self._run, threads, work))

    async def _run(self, threads: str, work: Callable[[], Message | None]) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(self._threads[threads], lambda: encode(work() or {}))

    async def _message(self, request: Request) -> dict[str, Any]:
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        if has_body:
            return await read_json(request, self._body_limit)
        await request.body()
        return {}

    async def _bytes(self, request: Request) -> bytes:
        return b"".join([piece async for piece in body_pieces(request, self._host.max_bucket_bytes)])

    async def _check_instance(self, request: Request) -> None:
        if request.headers.get(INSTANCE_HEADER, self._host.instance) != self._host.instance:
            message = "the server has restarted, and so lost any weights that were sent to it: load a new engine"
            raise HttpError(409, "server_restarted", message)


def routers(service: Service) -> tuple[APIRouter, APIRouter]:
    """What the remote backend needs to generate, and what only the admin key may do."""
    routes = Routes(service)
    generation = routes.router("engine", session=routes.session, submit=routes.submit)
    admin = routes.router("admin", update=routes.update, upload=routes.upload, **{"bucket/{update}": routes.bucket})
    return generation, admin
