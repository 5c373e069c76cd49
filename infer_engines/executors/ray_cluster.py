"""Runs replicas of a backend as actors on a Ray cluster: the one that is there, or a local one."""

import contextlib
import inspect
import logging
import os
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

from packaging.version import Version

from infer_engines import checks
from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.engine.futures import SafeFuture
from infer_engines.errors import BackendUnavailableError, EngineError, InvalidRequestError, UnsupportedError
from infer_engines.executors.backend import ExecutorBackend
from infer_engines.executors.backend_spec import BackendSpec, spec_for
from infer_engines.executors.executor import Executor
from infer_engines.executors.placement import MemoryShares, devices_each, trainer_devices
from infer_engines.executors.ray_actor import Actor
from infer_engines.executors.replica import WorkerHandle
from infer_engines.executors.worker import Args, Method, Reply, Worker
from infer_engines.patching import warn_if_untested
from infer_engines.weights.sources import failing_on_all_ranks
from infer_engines.weights.transfer import broadcast
from infer_engines.weights.transfer.sender import BroadcastOptions

MAX_REPLICAS = 1024
PLACEMENT_SECONDS = 120.0
GRACE_SECONDS = 10.0
BROADCAST_SECONDS = 60.0

_TESTED = "==2.61.*"
_RESOURCES = {"cuda": "GPU", "npu": "NPU", "cpu": "CPU"}
_LOCAL = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
_RESERVED_OPTIONS = ("max_restarts", "max_task_retries", "max_concurrency", "name", "lifetime", "get_if_exists")


def on_ray(
    load: Callable[..., Backend], request: ModelRequest, options: dict[str, Any], count: object, ray_options: object
) -> ExecutorBackend:
    with failing_on_all_ranks(request.model):
        count = checks.integer("replicas", count, low=1, high=MAX_REPLICAS)
        if not isinstance(ray_options := ray_options or {}, Mapping):
            raise checks.refusal("ray_options", "a dict of the options of a Ray actor", ray_options)
        for name in ray_options.keys() & _RESERVED_OPTIONS:
            raise UnsupportedError(f"ray_options cannot have {name}: the engine manages its replicas itself")
        if request.share_weights:
            raise UnsupportedError("replicas keep their own weights, so they refuse share_weights=True")
        if (kind := str(request.device)) not in ("auto", *_RESOURCES):
            raise UnsupportedError(
                f"Ray picks each replica's device, so device is auto, cpu, cuda or npu, not {kind!r}"
            )
        is_external = hasattr(inspect.getmodule(load), "RELEASES")
        spec = spec_for(load, request, options, needs_tensors=not is_external)
        each = devices_each(options)
        executor = RayExecutor()
        try:
            kind = executor.place(count, kind, each, ray_options)
            executor.share_memory(request, kind)
        except BaseException:
            executor.close()
            raise
        spec = replace(spec, request=replace(spec.request, device=kind))
        return ExecutorBackend(executor, spec, request, [f"replica {number}" for number in range(count)])


def probe() -> str:
    """Where replicas would run. It starts no cluster, and joins none."""
    address = os.environ.get("RAY_ADDRESS")
    where = f"the cluster at {address}" if address else "a cluster that starts on this machine, as RAY_ADDRESS is unset"
    return f"ray {_import_ray().__version__}: on {where}"


def _import_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise BackendUnavailableError("replicas need Ray: install it with `pip install 'swiftlite[ray]'`") from error
    return ray


def _broadcast_options() -> BroadcastOptions | None:
    """Like the network that it is for, the choice belongs to the cluster and not to the program."""
    name, is_encrypted = "SWIFTLITE_REPLICA_TRANSPORT", os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    chosen = os.environ.get(name) or ("ray" if is_encrypted else "auto")
    checks.one_of(name, chosen, ["auto", "ray", *broadcast.DEVICE_KINDS])
    if chosen in broadcast.DEVICE_KINDS:
        broadcast.device_for(chosen, "auto", "trainer")
        return BroadcastOptions(chosen, BROADCAST_SECONDS)
    return BroadcastOptions(None, BROADCAST_SECONDS) if chosen == "auto" else None


class RayExecutor(Executor):
    restarts = True

    _lock = threading.RLock()  # another engine may be collected, and so closed, while we hold it
    _users = 0  # of a connection that we have made, which ends with the last

    def __init__(self) -> None:
        self._ray = ray = _import_ray()
        self.broadcast = _broadcast_options()
        self._is_closed = False
        self._memory: MemoryShares | None = None
        with RayExecutor._lock:
            self._is_user = not ray.is_initialized() or RayExecutor._users > 0
            if not ray.is_initialized():
                _connect(ray)
            RayExecutor._users += self._is_user

    def place(self, count: int, kind: str, devices_each: int, given: Mapping[str, Any]) -> str:
        """Chooses what each replica takes, and returns the kind of its device."""
        nodes = [node["Resources"] for node in self._ray.nodes() if node["Alive"]]
        if kind == "auto":
            kind = next((kind for kind, name in _RESOURCES.items() if any(name in node for node in nodes)), "cpu")
        wanted: dict[str, Any] = {"num_cpus": 1, "scheduling_strategy": "SPREAD"}
        if kind == "cpu":
            wanted["num_cpus"] = _most_cores([node.get("CPU", 0) for node in nodes], count)
        else:
            wanted |= {"num_gpus": devices_each} if kind == "cuda" else {"resources": {"NPU": devices_each}}
        wanted |= {**given, "resources": wanted.get("resources", {}) | dict(given.get("resources") or {})}
        try:
            self._actors = self._ray.remote(Actor).options(**wanted)
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"Ray refuses ray_options: {error}") from error
        self._threads = max(int(wanted["num_cpus"]), 1) if kind == "cpu" else None
        needs = {"CPU": wanted["num_cpus"], "GPU": wanted.get("num_gpus", 0), **wanted["resources"]}
        self._needs = {name: amount for name, amount in needs.items() if amount}
        room = sum(
            min((node.get(name, 0) // need for name, need in self._needs.items()), default=count) for node in nodes
        )
        if room < count:
            raise BackendUnavailableError(
                f"the Ray cluster has room for {room:.0f} of {count} replicas: each needs {self._needs} on one node"
            )
        return kind

    def share_memory(self, request: ModelRequest, kind: str) -> None:
        if kind != "cpu":
            self._memory = MemoryShares(self._needs.get(_RESOURCES[kind], 1), trainer_devices(request, kind))

    def start(self, given_up: threading.Event) -> "_ActorHandle":
        if not self._ray.is_initialized():  # or Ray would start a cluster by itself
            raise BackendUnavailableError("Ray has been shut down")
        handle = _ActorHandle(self._ray, self._actors.remote())
        deadline = time.monotonic() + PLACEMENT_SECONDS
        placed = handle.submit(lambda actor: actor.ping.remote())
        ready = handle.submit(lambda actor: actor.begin.remote(self._threads))
        while not ready.done():
            if given_up.wait(0.05) or (time.monotonic() > deadline and not placed.done()):
                handle.kill()
                raise BackendUnavailableError(
                    f"Ray has had no {self._needs} free for {PLACEMENT_SECONDS:g} s: close an engine that holds them, "
                    "or have each replica take less by ray_options"
                )
        if error := ready.exception():
            handle.kill()
            raise EngineError(f"a replica's process could not start. Is swiftlite installed on each node? {error}")
        handle.devices = ready.result()
        return handle

    @contextlib.contextmanager
    def loading(self, handle: WorkerHandle, spec: BackendSpec) -> Iterator[BackendSpec]:
        assert isinstance(handle, _ActorHandle)
        with self._memory.loading_on(handle.devices) if self._memory else contextlib.nullcontext() as share:
            yield replace(spec, request=replace(spec.request, memory_share=share))

    @staticmethod
    def find_address() -> str:
        ray = _import_ray()
        return str(ray.util.get_node_ip_address()) if ray.is_initialized() else ""

    def share(self, data: bytes) -> Any:
        with RayExecutor._lock:
            if self._is_closed or not self._ray.is_initialized():  # or Ray would start a cluster by itself
                raise EngineError("the engine is closed" if self._is_closed else "Ray has been shut down")
            return self._ray.put(data)

    def close(self) -> None:
        with RayExecutor._lock:
            RayExecutor._users -= self._is_user
            if self._is_user and not RayExecutor._users:
                self._ray.shutdown()
            self._is_user, self._is_closed = False, True


def _connect(ray: Any) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    handler, is_local = signal.getsignal(signal.SIGTERM), not os.environ.get("RAY_ADDRESS")
    if is_local and Version(ray.__version__).release < (2, 61):
        raise BackendUnavailableError(
            f"a cluster of ray {ray.__version__} may run the code of any user of this machine: "
            "upgrade it with `pip install 'swiftlite[ray]'`"
        )
    warn_if_untested("ray", _TESTED)
    try:
        options = {**_LOCAL, "_temp_dir": _private_folder()} if is_local else {}
        with _on_loopback() if is_local else contextlib.nullcontext():
            ray.init(logging_level=logging.WARNING, **options)
    except Exception as error:
        raise BackendUnavailableError(f"Ray could not start, or reach its cluster: {error}") from error
    finally:
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)


def _private_folder() -> str:
    """For its sockets, logs and spilled weights. Ray opens its folder to all users, so that lies within one of ours."""
    from ray._common.utils import get_default_system_temp_dir

    parent = Path(get_default_system_temp_dir())  # type: ignore[no-untyped-call]
    parent.mkdir(parents=True, exist_ok=True)
    ours = tempfile.mkdtemp(prefix="ray", dir=parent)
    return str(Path(ours, "0"))  # the names are short, since a socket's whole path may have 107 bytes


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    """Given 127.0.0.1, Ray listens on every interface all the same, unless it is told that no node will join."""
    from ray._private import ray_constants

    variables, was_enabled = dict(os.environ), ray_constants.ENABLE_RAY_CLUSTER
    os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"  # for the processes that it starts
    ray_constants.ENABLE_RAY_CLUSTER = False  # this process read the variable as it imported Ray
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_enabled
        for name in os.environ.keys() - variables:  # Ray sets some of its own, such as PYTHONBREAKPOINT
            del os.environ[name]
        os.environ.update(variables)


def _most_cores(nodes: list[float], count: int) -> float:
    """That each replica can have on one node. With more replicas than cores they share."""
    choices = [*range(int(max(nodes)), 0, -1), *(2.0**-power for power in range(1, 11))]
    return next((cores for cores in choices if sum(node // cores for node in nodes) >= count), 1)


class _ActorHandle:
    def __init__(self, ray: Any, actor: Any) -> None:
        self._ray, self._actor = ray, actor
        self.devices: set[str] = set()
        self._lock = threading.RLock()
        self._pending: set[Future[Any]] = set()

    def send(self, method: Method[*Args, Reply], *args: *Args) -> SafeFuture[Any]:
        return self.submit(lambda actor: actor.run.remote(method, *args))

    def submit(self, task: Callable[[Any], Any]) -> SafeFuture[Any]:
        reply = SafeFuture[Any]()

        def pass_on(answered: Future[Any]) -> None:
            with self._lock:
                if reply in self._pending:
                    self._pending.remove(reply)
                    error = answered.exception()
                    reply.set_exception(error) if error else reply.set_result(answered.result())

        with self._lock:
            actor = self._actor
            self._pending.add(reply)
        if actor is None or not self._ray.is_initialized():
            self.kill()
        else:
            task(actor).future().add_done_callback(pass_on)
        return reply

    def close(self) -> None:
        with contextlib.suppress(Exception):
            self.send(Worker.close).result(GRACE_SECONDS)
        self.kill()

    def kill(self) -> None:
        with self._lock:
            actor, pending, self._actor, self._pending = self._actor, self._pending, None, set()
        if actor is not None and self._ray.is_initialized():
            self._ray.kill(actor)
        for reply in pending:
            reply.set_exception(ConnectionError("it was closed"))
