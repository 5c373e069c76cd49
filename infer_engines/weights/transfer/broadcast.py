"""A process group of a sender and its receivers on other machines, which is kept from one update to the next.

It is made without `init_process_group`, so nobody's own groups know of it, and it carries only bytes. Its members find
each other through messages that only the engine's owner can send, and not at a store that listens on a port.

Gloo, NCCL and HCCL take a connection from whoever comes first. So the invitation has a secret, and no weight is sent
until part of it has reached every receiver by broadcast. That settles who is on gloo's one connection between two
members. NCCL and HCCL spread a bucket over many, so there each has a keyed checksum too.
"""

import contextlib
import hashlib
import importlib
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import torch
from torch import Tensor, distributed

from infer_engines import devices
from infer_engines.errors import UnsupportedError, WeightSyncError
from infer_engines.weights.transfer.buckets import PAGE_BYTES, SLOTS, Transport, round_up

Collective = Literal["gloo", "nccl", "hccl"]
DEVICE_KINDS: dict[Collective, str] = {"gloo": "cpu", "nccl": "cuda", "hccl": "npu"}
SENDER = 0

c10d: Any = distributed  # much of what a group is made from has no static types
_PASSWORD_BYTES = 32
_BLOCK_WORDS = PAGE_BYTES // 4  # of 32 bits, in a block of the checksum
_BLOCKS_AT_ONCE = 4096  # which take 32 MiB as int64
_ONE_CONNECTION = ("gloo",)


class BroadcastError(WeightSyncError):
    """The group could not be formed, or has broken."""


@dataclass(frozen=True)
class Invitation:
    group: str
    secret: str
    collective: Collective
    rank: int
    size: int
    timeout: float


@dataclass(frozen=True)
class Progress:
    entries: dict[str, str]  # that a member has set in the store since it was last asked, in hex
    has_joined: bool


def device_in_use() -> torch.device:
    """The accelerator on which this process has the most tensors, or the CPU. It starts no device."""
    for kind in ("cuda", "npu"):
        if (runtime := getattr(torch, kind, None)) and runtime.is_initialized():
            used = max((torch.device(kind, n) for n in range(runtime.device_count())), key=devices.allocated_bytes)
            if devices.allocated_bytes(used):
                return used
    return torch.device("cpu")


def device_for(transport: Collective, device: str | torch.device, side: str) -> torch.device:
    """Where the buckets lie. Raises if this process cannot take part."""
    kind = DEVICE_KINDS[transport]
    if device == "auto" and (used := device_in_use()).type == kind:
        device = used
    resolved = devices.resolve_device("cpu" if kind == "cpu" else device)
    if resolved.type != kind or not distributed.is_available() or not distributed.is_backend_available(transport):
        raise UnsupportedError(f"transport={transport!r} needs a {kind} device and torch's {transport} on the {side}")
    if transport == "nccl" and os.environ.get("NCCL_COMM_ID"):
        raise UnsupportedError(f"unset NCCL_COMM_ID on the {side}: it makes NCCL's id public, so anyone could join")
    return resolved


def nccl_gpu(device: torch.device) -> str | None:
    """The UUID of the device, if it is a GPU from which this process can use NCCL."""
    with contextlib.suppress(UnsupportedError):
        return str(torch.cuda.get_device_properties(device_for("nccl", device, "engine")).uuid)
    return None


def checksum(flat: Tensor, key: Tensor) -> str:
    """A multilinear hash of each block, on its device. Without `key`, a change passes once in 2**32 tries at most."""
    blocks = flat.view(torch.int32).view(-1, len(key))
    sums = torch.cat([(part.long() * key).sum(1) for part in blocks.split(_BLOCKS_AT_ONCE)])  # modulo 2**64
    return hashlib.sha256(sums.cpu().numpy().tobytes()).hexdigest()


class Group:
    """One member's end. It joins on a thread of its own, while its owner passes the store's entries on."""

    def __init__(self, invitation: Invitation, address: str, device: str | torch.device = "auto") -> None:
        """`address` is this member's, as the others can reach it."""
        self.id, self.device = invitation.group, torch.device("cpu")
        self._timeout = timedelta(seconds=invitation.timeout)
        self._store = _Store(invitation.timeout)
        self._group: Any = None
        self._works: dict[int, Any] = {}  # each keeps the group's connections open
        self._key: Tensor | None = None
        self._failure: Exception | None = None
        self._joined = threading.Event()  # also if it has failed to
        arguments = invitation, address, device
        threading.Thread(target=self._join, args=arguments, name="swiftlite-broadcast", daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return self._joined.is_set() and self._failure is None

    def exchange(self, entries: dict[str, str], wait: float = 0) -> Progress:
        """Takes what the other members have set in the store. Raises if this one has failed to join."""
        self._store.put(entries)
        has_joined = self._joined.wait(wait)
        if self._failure is not None:
            raise type(self._failure)(*self._failure.args)
        return Progress(self._store.take(), has_joined)

    def checksum(self, flat: Tensor) -> bytes:
        return b"" if self._key is None else checksum(flat, self._key).encode()

    def start(self, number: int, tensor: Tensor) -> None:
        options = c10d.BroadcastOptions()
        options.rootRank = SENDER
        with self._running():
            self._works[number] = self._group.broadcast([tensor], options)

    def wait(self, number: int) -> None:
        with self._running():
            self._works.pop(number).wait(self._timeout)

    def close(self) -> None:
        """The broadcasts of the other members then fail. Gloo first waits for those that this one has started."""
        self._failure = self._failure or BroadcastError("the group is closed")
        self._store.close()
        with contextlib.suppress(AttributeError, RuntimeError):  # not every group has it in every release
            self._group.abort()
        self._works, self._group = {}, None

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        try:
            with devices.activate(self.device):
                yield
        except (RuntimeError, AttributeError, KeyError) as error:  # the last two once it is closed
            self._failure = self._failure or BroadcastError(str(error))
            self.close()
            raise BroadcastError(f"the broadcast failed: {self._failure}") from None

    def _join(self, invitation: Invitation, address: str, device: str | torch.device) -> None:
        rank, collective = invitation.rank, invitation.collective
        try:
            self.device = device_for(collective, device, "trainer" if rank == SENDER else "engine")
            derived = bytearray(
                hashlib.shake_256(invitation.secret.encode()).digest(_PASSWORD_BYTES + 8 * _BLOCK_WORDS)
            )
            password = torch.frombuffer(derived[:_PASSWORD_BYTES], dtype=torch.uint8).to(self.device)
            if collective not in _ONE_CONNECTION:
                self._key = torch.frombuffer(derived[_PASSWORD_BYTES:], dtype=torch.int64).to(self.device)
            with devices.activate(self.device):
                self._group = _new_group(collective, self._store, rank, invitation.size, address, self._timeout)
            self.start(-1, arrived := password.clone() if rank == SENDER else torch.zeros_like(password))
            self.wait(-1)
            if not torch.equal(arrived, password):
                raise BroadcastError("another program has connected in the trainer's place")
        except Exception as error:
            kind = UnsupportedError if isinstance(error, UnsupportedError) else BroadcastError
            self._failure = self._failure or kind(str(error))
        if self._failure is not None:
            self.close()
        self._joined.set()


class BroadcastTransport(Transport):
    """The sender's end never raises. If the group breaks, each receiver that has missed a bucket does."""

    is_asynchronous = True

    def __init__(self, slot_bytes: int, group: Group) -> None:
        super().__init__(slot_bytes, group.device)
        self._group = group
        self._sent: dict[int, int] = {}  # the bucket that is on its way from each slot

    def slot(self, number: int) -> Tensor:
        self._wait_for(number % SLOTS)
        return self._allocated(number % SLOTS)

    def send(self, number: int, size: int) -> bytes:
        bucket = self._pages(number, size)
        signature = self._group.checksum(bucket)
        with contextlib.suppress(BroadcastError):
            self._group.start(number, bucket)
            self._sent[number % SLOTS] = number
        return signature

    def start(self, number: int, size: int) -> None:
        super().start(number, size)
        self._group.start(number, self._pages(number, size))

    def finish(self, number: int, size: int, payload: memoryview) -> Tensor:
        self._group.wait(number)
        if self._group.checksum(bucket := self._pages(number, size)) != payload:
            raise BroadcastError("a bucket that came by broadcast is not the one that the trainer sent")
        return bucket

    def close(self) -> None:
        for index in [*self._sent]:
            self._wait_for(index)
        super().close()

    def _pages(self, number: int, size: int) -> Tensor:
        return self.slot(number)[: round_up(max(size, 1), PAGE_BYTES)]

    def _wait_for(self, index: int) -> None:
        if index in self._sent:
            try:
                self._group.wait(self._sent.pop(index))
            except BroadcastError:
                del self._slots[index]  # it may still be read, so it must not be filled again


class _Store(c10d.Store if distributed.is_available() else object):  # type: ignore[misc]
    """Has what a process group calls. A `TCPStore` in its place would listen on a port that anyone can use."""

    def __init__(self, timeout: float) -> None:
        super().__init__()
        self._seconds, self._changed, self._is_closed = timeout, threading.Condition(), False
        self._known: dict[str, bytes] = {}
        self._unsent: dict[str, str] = {}

    def put(self, entries: dict[str, str]) -> None:
        with self._changed:
            self._known |= {key: bytes.fromhex(value) for key, value in entries.items()}
            self._changed.notify_all()

    def take(self) -> dict[str, str]:
        with self._changed:
            entries, self._unsent = self._unsent, {}
        return entries

    def close(self) -> None:
        self._is_closed = True
        self.put({})

    def set(self, key: str, value: str | bytes) -> None:
        with self._changed:
            self._unsent[key] = (value.encode() if isinstance(value, str) else value).hex()
            self.put({key: self._unsent[key]})

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._known[key]

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or self.check(keys), self._seconds)
        if not self.check(keys):
            raise RuntimeError("another member did not give its address")

    def check(self, keys: Sequence[str]) -> bool:
        return all(key in self._known for key in keys)


def _new_group(transport: Collective, store: Any, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    if transport == "gloo":
        options = c10d.ProcessGroupGloo._Options()  # noqa: SLF001
        options._devices, options._timeout = [c10d.ProcessGroupGloo.create_device(hostname=address)], timeout  # noqa: SLF001
        return c10d.ProcessGroupGloo(store, rank, size, options)
    if transport == "nccl":
        kind = c10d.ProcessGroupNCCL
    else:
        kind = importlib.import_module("torch_npu._C._distributed_c10d").ProcessGroupHCCL
    options = kind.Options()
    options._timeout = 4 * timeout  # for its watchdog, before which our own wait must give up  # noqa: SLF001
    with _surviving_lost_members():
        return kind(store, rank, size, options)


@contextlib.contextmanager
def _surviving_lost_members() -> Iterator[None]:
    """By default NCCL's watchdog ends the process when a member dies. A group reads this variable as it is made."""
    name, clean_up_only = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"
    before, os.environ[name] = os.environ.get(name), clean_up_only
    try:
        yield
    finally:
        del os.environ[name]
        if before is not None:
            os.environ[name] = before
