"""Runs a backend in a process of its own, for a library that kills processes or takes over signals."""

import contextlib
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from torch import nn

from infer_engines import devices
from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.engine.commands import EngineThread
from infer_engines.engine.futures import SafeFuture
from infer_engines.errors import EngineError, SwiftliteError, UnsupportedError
from infer_engines.executors.backend import ExecutorBackend
from infer_engines.executors.backend_spec import spec_for
from infer_engines.executors.environment import is_of_torchrun
from infer_engines.executors.executor import Executor
from infer_engines.executors.worker import Args, Method, Reply, Worker
from infer_engines.models.loading import language_model
from infer_engines.weights.sources import failing_on_all_ranks

GRACE_SECONDS = 10.0  # for the backend to close, before its processes are killed

_POLL_SECONDS = 0.1


def in_child(
    name: str, load: Callable[..., Backend], request: ModelRequest, options: dict[str, Any]
) -> ExecutorBackend:
    """`load(request, **options)` runs on the child's main thread, as every later call of its backend does.

    In the place of a live module it gets one on the meta device. The weights follow as an update.
    """
    with failing_on_all_ranks(request.model):
        if request.share_weights:
            raise UnsupportedError(f"the {name} backend keeps its own weights, so it refuses share_weights=True")
        is_live = isinstance(request.model, nn.Module) and request.device == "auto"
        device = devices.resolve_device(language_model(request.model).device if is_live else request.device)  # type: ignore[arg-type]
        spec = spec_for(load, replace(request, device=device), options, needs_tensors=False)
        return ExecutorBackend(_ChildExecutor(), spec, request, [f"the process of the {name} backend"])


class _ChildExecutor(Executor):
    def start(self, given_up: threading.Event) -> "_Child":
        return _Child()


class _Child:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        variables = {name: value for name, value in os.environ.items() if not is_of_torchrun(name)}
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
        self._lock, self._is_closed = threading.RLock(), False
        self._connection = Connection(os.dup(self._socket.fileno()))
        self._thread = EngineThread(step=lambda: False, on_exit=self._connection.close)  # it only runs commands

    def send(self, method: Method[*Args, Reply], *args: *Args) -> SafeFuture[Reply | SwiftliteError]:
        message = pickle.dumps((method, *args), pickle.HIGHEST_PROTOCOL)
        return self._thread.post(lambda: self._exchange(message))

    def close(self) -> None:
        with self._lock:
            is_first, self._is_closed = not self._is_closed, True
        if is_first:
            self._socket.shutdown(socket.SHUT_RDWR)  # unlike closing, it works while a forked data loader has a copy
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._thread.close()
        self._socket.close()
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _exchange(self, message: bytes) -> Any:
        try:
            self._connection.send_bytes(message)
            while not self._connection.poll(_POLL_SECONDS):
                if self._process.poll() is not None:  # what it has started may hold its end open
                    raise EOFError
            return pickle.loads(self._connection.recv_bytes())
        except Exception:
            raise EngineError(self._why_ended()) from None

    def _why_ended(self) -> str:
        try:
            status = self._process.wait(1)
        except subprocess.TimeoutExpired:
            return "it no longer answers"
        return f"it was killed by {signal.Signals(-status).name}" if status < 0 else f"its exit status is {status}"


def serve(descriptor: int, parent: int) -> None:
    """The child's main function."""
    scratch = os.environ["TMPDIR"]

    def end() -> None:
        shutil.rmtree(scratch, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)

    def end_after_parent() -> None:
        while os.getppid() == parent:
            time.sleep(_POLL_SECONDS)
        time.sleep(GRACE_SECONDS)
        end()

    os.set_inheritable(descriptor, False)
    threading.Thread(target=end_after_parent, daemon=True).start()
    connection = Connection(descriptor)
    with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(Worker()) as worker:
        while True:
            connection.send_bytes(pickle.dumps(worker.run(*pickle.loads(connection.recv_bytes()))))
    end()
