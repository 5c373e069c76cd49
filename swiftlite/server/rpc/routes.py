"""A route for each of the operations in `remote/messages.py`."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic import BaseModel

from infer_engines import __version__
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import FORMAT_HEADER, INSTANCE_HEADER
from infer_engines.backends.remote.messages import Operation, ReplyT
from swiftlite.server.bodies import read_bytes, read_json
from swiftlite.server.errors import HttpError
from swiftlite.server.rpc.operations import Operations
from swiftlite.server.rpc.streams import CallResponse, StreamResponse, encode
from swiftlite.server.service import Service

BodyT = TypeVar("BodyT", bound=messages.Request)

_THREADS = 32


class Routes:
    """`generation` has what the remote backend needs to generate, and `admin` what only the admin key may do."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._operations = operations = Operations(service)
        # Buckets have threads of their own: any number of other calls may be waiting for their update to end.
        self._pools = {
            pool: ThreadPoolExecutor(_THREADS, "swiftlite-control") for pool in ("engine", "admin", "bucket")
        }
        self.generation = APIRouter(dependencies=[Depends(self._check_instance)], lifespan=self._lifespan)
        self.admin = APIRouter(dependencies=[Depends(self._check_instance)])

        engine = service.engine
        self._add(messages.GREET, self._greet)
        self._add_call(messages.DESCRIBE, lambda _: operations.description)
        self._add_call(messages.STATE, lambda _: operations.state())
        self._add(messages.SESSION, self._session)
        self._add(messages.SUBMIT, self._submit)
        self._add_call(messages.CANCEL, lambda body: operations.session(body.session).cancel(body.jobs))
        self._add_call(messages.STATS, lambda body: operations.session(body.session).put_stats())
        self._add_call(messages.ABORT, lambda _: operations.abort())
        self._add_call(messages.SLEEP, lambda body: engine.sleep(body.level))
        self._add_call(messages.WAKE_UP, lambda _: engine.wake_up())
        self._add_call(messages.FLUSH_CACHE, lambda _: engine.flush_cache())
        self._add_packed(messages.UPLOAD, operations.upload)
        self._add_packed(messages.CHECK_ADAPTER, operations.check_adapter)
        self._add_call(messages.LAYOUT, lambda _: operations.layout())
        self._add_call(messages.FINGERPRINTS, operations.fingerprints)
        self._add_call(messages.BASE_FINGERPRINTS, lambda _: operations.base_fingerprints())
        self._add_call(messages.CHECK_UPDATE, lambda body: engine.core.backend.check_update(body.names))
        self._add_call(messages.CHECK_BASE, operations.check_base)
        self._add(messages.UPDATE, self._update)
        self._add_call(messages.ATTACH, lambda body: operations.update(body.update).attach(body.offer), pool="bucket")
        self._add(messages.JOIN, self._join)
        self._add_call(messages.EXCHANGE, operations.exchange, pool="bucket")
        self._add(messages.bucket_of("{update}"), self._bucket)
        self._add_call(messages.COMMIT, lambda body: operations.update(body.update).put(body), pool="bucket")

    def _add(self, operation: Operation[Any, Any], endpoint: Callable[..., Awaitable[Response]]) -> None:
        router = self.generation if operation.path.startswith("engine/") else self.admin
        router.post(f"/{operation.path}")(endpoint)

    def _add_call(
        self, operation: Operation[BodyT, ReplyT], handler: Callable[[BodyT], ReplyT | None], pool: str | None = None
    ) -> None:
        async def endpoint(request: Request) -> Response:
            body = await self._body(request, operation)
            return self._call(request, pool or operation.path.partition("/")[0], partial(handler, body))

        self._add(operation, endpoint)

    def _add_packed(self, operation: Operation[bytes, Any], handler: Callable[[bytes], None]) -> None:
        async def endpoint(request: Request) -> Response:
            packed = await read_bytes(request, self._operations.max_bucket_bytes)
            return self._call(request, "admin", partial(handler, packed))

        self._add(operation, endpoint)

    async def _greet(self, request: Request) -> Response:
        await self._body(request, messages.GREET)
        ours = messages.Greeting(format=messages.FORMAT, version=__version__, instance=self._operations.instance)
        if FORMAT_HEADER not in request.headers:  # a client of format 1 would not say by itself which side to upgrade
            raise HttpError(409, "backend_unavailable", messages.format_mismatch(messages.Greeting(format=1), ours))
        return self._call(request, "engine", lambda: ours)

    async def _session(self, request: Request) -> Response:
        await self._body(request, messages.SESSION)
        operations = self._operations
        return StreamResponse(request, operations.pulse, operations.open_session, self._service.admission.check_open)

    async def _submit(self, request: Request) -> Response:
        body = await self._body(request, messages.SUBMIT)

        async def admit() -> bytes:
            session = self._operations.session(body.session)
            del body.jobs[session.take_slots(len(body.jobs)) :]
            try:
                return await self._run("engine", partial(self._operations.submit, body))
            except BaseException:
                session.release_slots(len(body.jobs))
                raise

        return CallResponse(request, self._operations.pulse, admit)

    async def _update(self, request: Request) -> Response:
        open_update = partial(self._operations.open_update, await self._body(request, messages.UPDATE))
        return StreamResponse(request, self._operations.pulse, open_update, self._service.admission.check_open)

    async def _join(self, request: Request) -> Response:
        body, address = await self._body(request, messages.JOIN), request.scope["server"][0]
        join = partial(self._operations.join, body.invitation, address)
        return StreamResponse(request, self._operations.pulse, join, self._service.admission.check_open)

    async def _bucket(self, request: Request, update: str) -> Response:
        posted = await read_bytes(request, self._operations.max_bucket_bytes)
        return self._call(request, "bucket", lambda: self._operations.update(update).put(posted))

    async def _body(self, request: Request, operation: Operation[BodyT, Any]) -> BodyT:
        return await read_json(request, self._service.settings.max_body_bytes, operation.request.parse, if_empty=b"{}")

    def _call(self, request: Request, pool: str, work: Callable[[], BaseModel | None]) -> Response:
        return CallResponse(request, self._operations.pulse, partial(self._run, pool, work))

    async def _run(self, pool: str, work: Callable[[], BaseModel | None]) -> bytes:
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._pools[pool], lambda: encode(work() or messages.Reply()))

    async def _check_instance(self, request: Request) -> None:
        if request.headers.get(INSTANCE_HEADER, self._operations.instance) != self._operations.instance:
            message = "the server has restarted, and so lost any weights that were sent to it: load a new engine"
            raise HttpError(409, "server_restarted", message)

    @contextlib.asynccontextmanager
    async def _lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        yield
        for pool in self._pools.values():
            pool.shutdown(wait=False, cancel_futures=True)
