"""Runs a backend in a process of its own, for a library that kills processes or takes over signals."""

import contextlib
import os
import pickle
import queue
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from torch import nn

from infer_engines import devices
from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.errors import UnsupportedError
from infer_engines.executors.backend import HostedBackend, host
from infer_engines.executors.backend_spec import recipe_for
from infer_engines.executors.worker import Worker
from infer_engines.models.loading import language_model
from infer_engines.weights.sources import failing_on_all_ranks

GRACE_SECONDS = 10.0  # for the backend to close, before its processes are killed

_POLL_SECONDS = 0.1
# With these a library would take the child for one of the trainer's ranks.
_OF_TORCHRUN = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_")


def in_child(name: str, load: Callable[..., Backend], request: ModelRequest, options: dict[str, Any]) -> HostedBackend:
    """`load(request, **options)` runs on the child's main thread, as every later call of its backend does.

    In the place of a live module it gets one on the meta device. The weights follow as an update.
    """
    with failing_on_all_ranks(request.model):
        if request.share_weights:
            raise UnsupportedError(f"the {name} backend keeps its own weights, so it refuses share_weights=True")
        is_live = isinstance(request.model, nn.Module) and request.device == "auto"
        device = devices.resolve_device(language_model(request.model).device if is_live else request.device)  # type: ignore[arg-type]
        recipe = recipe_for(load, replace(request, device=device), options, needs_tensors=False)
        return host(_Machine(), recipe, request, [f"the process of the {name} backend"])


class _Machine:
    restarts = False

    def start(self, given_up: threading.Event) -> "_Child":
        return _Child()

    def share(self, data: bytes) -> bytes:
        return data

    def close(self) -> None:
        """The child was all that there was."""


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_OF_TORCHRUN)}
        self._scratch = tempfile.mkdtemp(prefix="swiftlite-")  # its TMPDIR, as a crash may leave a checkpoint there
        variables |= {"TMPDIR": self._scratch, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", f"from {__name__} import serve; serve({theirs.fileno()}, {os.getpid()})"],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # ours may be a command's results
                env=variables,
                start_new_session=True,  # out of Ctrl-C's reach, and one group with all that it starts
            )
        self._outbox: queue.SimpleQueue[tuple[bytes, Future[Any]] | None] = queue.SimpleQueue()
        self._lock, self._is_closed = threading.RLock(), False
        self._thread = threading.Thread(target=self._converse, name="swiftlite-child", daemon=True)
        self._thread.start()

    def send(self, *message: Any) -> Future[Any]:
        data, reply = pickle.dumps(message, pickle.HIGHEST_PROTOCOL), Future[Any]()
        with self._lock:
            if self._is_closed:
                reply.set_exception(ConnectionError(self._ending()))
            else:
                self._outbox.put((data, reply))
        return reply

    def close(self) -> None:
        with self._lock:
            is_first, self._is_closed = not self._is_closed, True
        if is_first:
            self._outbox.put(None)
            self._socket.shutdown(socket.SHUT_RDWR)  # unlike closing, it works while a forked data loader has a copy
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._thread.join()
        self._socket.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _converse(self) -> None:
        with Connection(os.dup(self._socket.fileno())) as connection:
            while (parcel := self._outbox.get()) is not None:
                try:
                    connection.send_bytes(parcel[0])
                    while not connection.poll(_POLL_SECONDS):
                        if self._process.poll() is not None:  # what it has started may hold its end open
                            raise EOFError
                    parcel[1].set_result(pickle.loads(connection.recv_bytes()))
                except Exception:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        self._process.wait(1)
                    parcel[1].set_exception(ConnectionError(self._ending()))
                del parcel

    def _ending(self) -> str:
        if (status := self._process.poll()) is None:
            return "it no longer answers"
        return f"it was killed by {signal.Signals(-status).name}" if status < 0 else f"its exit status is {status}"


def serve(descriptor: int, parent: int) -> None:
    """The child's whole life."""

    scratch = os.environ["TMPDIR"]

    def end() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def outlive_no_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        time.sleep(GRACE_SECONDS)
        end()

    os.set_inheritable(descriptor, False)
    threading.Thread(target=outlive_no_parent, daemon=True).start()
    connection = Connection(descriptor)
    worker = Worker(
        lambda: pickle.loads(connection.recv_bytes()), lambda reply: connection.send_bytes(pickle.dumps(reply))
    )
    with contextlib.suppress(EOFError, ConnectionError):
        worker.serve()
    end()
