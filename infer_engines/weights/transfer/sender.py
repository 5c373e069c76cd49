"""The end of an update that fills buckets, and sends each to every receiver by the best way that it can be reached."""

import contextlib
import math
import secrets
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from infer_engines import devices
from infer_engines.errors import SwiftliteError, UnsupportedError
from infer_engines.logs import logger
from infer_engines.lora import Weight
from infer_engines.weights.layout import WeightSpec
from infer_engines.weights.transfer import broadcast
from infer_engines.weights.transfer.broadcast import BroadcastError, Collective, Group, Invitation, Progress
from infer_engines.weights.transfer.buckets import PAGE_BYTES, SLOTS, Piece, Transport, pack_message, round_up
from infer_engines.weights.transfer.cuda_ipc import CudaIpcTransport
from infer_engines.weights.transfer.receiver import Choice, Offer, TransportName
from infer_engines.weights.transfer.serialization import dtype_name
from infer_engines.weights.transfer.shared_memory import SharedMemory
from infer_engines.weights.transfer.writer import WeightWriter

_POLL_SECONDS = 0.005


class Peer(Protocol):
    """A receiver, by the private channel that leads to it: the admin routes, or an executor's messages."""

    def attach(self, offer: Offer) -> Choice:
        """Calls its `Receiver.attach`."""

    def join(self, invitation: Invitation) -> None:
        """Makes it start a `Group`, in the place of the last that it had from us."""

    def exchange(self, group: str, entries: dict[str, str]) -> Progress:
        """Calls that group's `exchange`."""


PeerT = TypeVar("PeerT", bound=Peer)


@dataclass(frozen=True)
class BroadcastOptions:
    """With no `collective`, it is NCCL where each member has a GPU of its own and gloo elsewhere, if they work."""

    collective: Collective | None
    timeout: float
    device: str | torch.device = "auto"


class Sender:
    """Keeps what is slow to make from one update to the next: the shared memory, and the broadcast's group."""

    def __init__(
        self, bucket_bytes: int, options: BroadcastOptions | None, *, shares_memory: bool = True, uses_gpu: bool = True
    ) -> None:
        self.used: list[TransportName] = []  # for each peer of the last update
        self._bucket_bytes, self._options, self._shares_memory = bucket_bytes, options, shares_memory
        self._uses_gpu = uses_gpu
        self._memory: SharedMemory | None = None
        self._group: Group | None = None
        self._members: list[Peer] = []  # of the group, or of the one that could not be formed

    def connect(
        self, peers: Sequence[PeerT], model_bytes: int, address: str, exits: contextlib.ExitStack
    ) -> dict[Transport, list[PeerT]]:
        """The transports of one update, which `exits` closes. `address` is ours, as other machines reach it."""
        size, device = round_up(min(self._bucket_bytes, model_bytes), PAGE_BYTES), broadcast.device_in_use()
        transports: dict[TransportName, Transport] = {}  # the first is filled, and the others copy from it
        offer = Offer(size, group=self._group_id())
        with contextlib.suppress(OSError):
            if self._shares_memory:
                if self._memory is None or self._memory.slot_bytes != size:
                    self._memory = SharedMemory(size)
                offer = replace(offer, memory=self._memory.handle)
                if self._uses_gpu and devices.is_cuda(device):
                    transports["cuda_ipc"] = ipc = exits.enter_context(
                        contextlib.closing(CudaIpcTransport(size, device))
                    )
                    offer = replace(offer, gpu_memory=ipc.handle)
        choices = {peer: peer.attach(offer) for peer in peers}

        def having(*names: TransportName) -> list[PeerT]:
            return [peer for peer, choice in choices.items() if choice.transport in names]

        if (memory := self._memory) and having("shared_memory"):
            try:
                transports["shared_memory"] = memory.map()
            except OSError:
                choices |= {peer: peer.attach(Offer(size)) for peer in having("shared_memory")}
        if self._options and (distant := having("broadcast", "messages")):
            if distant != self._members or (self._group and having("messages")):
                self._form(self._options, {peer: choices[peer] for peer in distant}, address)
                choices |= {peer: peer.attach(Offer(size, group=self._group_id())) for peer in distant}
            if self._group:
                transports["broadcast"] = broadcast.BroadcastTransport(size, self._group)
                exits.callback(transports["broadcast"].close)
        transports["messages"] = Transport(size)
        self.used = [choice.transport for choice in choices.values()]
        return {transport: having(name) for name, transport in transports.items() if having(name)}

    def close(self) -> None:
        """Also after an update that has failed, since a receiver may still read its buckets. It can be used again."""
        self._memory = None
        if self._group is not None:
            self._leave()

    def _group_id(self) -> str | None:
        return self._group.id if self._group and self._group.is_usable else None

    def _leave(self) -> None:
        group, self._group, self._members = self._group, None, []
        if group is not None:
            group.close()

    def _form(self, options: BroadcastOptions, choices: Mapping[Peer, Choice], address: str) -> None:
        self._leave()
        gpus = [broadcast.nccl_gpu(broadcast.device_in_use()), *(choice.gpu for choice in choices.values())]
        collective = options.collective or ("nccl" if len({*gpus} - {None}) == len(gpus) else "gloo")
        ours = Invitation(secrets.token_hex(16), secrets.token_hex(32), collective, 0, len(gpus), options.timeout)
        self._group = group = Group(ours, address, options.device)
        try:
            for rank, peer in enumerate(choices, start=1):
                peer.join(replace(ours, rank=rank))
            _wait_for_members(group, [*choices], options.timeout)
        except SwiftliteError as error:
            self._leave()
            failure = f"the trainer and the engine did not reach each other by {collective}"
            if options.collective is None:
                logger.warning("Weights travel in messages, which takes longer, since %s: %s", failure, error)
            elif isinstance(error, UnsupportedError):
                raise
            else:
                raise BroadcastError(
                    f"{failure}, so no weight was sent. Send the update again, or choose another transport. "
                    f"The cause: {error}"
                ) from None
        self._members = [*choices]


def _wait_for_members(group: Group, peers: Sequence[Peer], timeout: float) -> None:
    """Takes each member's entries in the store to all the others, until all have the password."""
    deadline = time.monotonic() + timeout
    entries: dict[str, str] = {}
    while time.monotonic() < deadline:
        members = [*(peer.exchange(group.id, entries) for peer in peers), group.exchange(entries, _POLL_SECONDS)]
        if all(member.has_joined for member in members):
            return
        entries = {key: value for member in members for key, value in member.entries.items()}
    raise BroadcastError(f"they had not all joined after {timeout:g} s")


class BucketWriter(WeightWriter, Generic[PeerT]):
    """Copies each tensor into a bucket, in the engine's dtype. It runs up to two buckets ahead of the receivers."""

    def __init__(self, sender: Sender, specs: Mapping[str, WeightSpec]) -> None:
        self._sender, self._specs = sender, specs
        self._transports: dict[Transport, list[PeerT]] = {}
        self._connections = contextlib.ExitStack()
        self._posted: deque[Callable[[], object]] = deque()
        self._bucket: Tensor | None = None
        self._pieces: list[Piece] = []
        self._number = self._size = 0

    @abstractmethod
    def post(self, messages: list[tuple[bytes, list[PeerT]]]) -> Callable[[], object]:
        """Sends one bucket's messages. What it returns waits until the peers have got through all earlier ones."""

    def connect(self, peers: Sequence[PeerT], address: str) -> None:
        model_bytes = sum(math.prod(spec.shape) * spec.dtype.itemsize for spec in self._specs.values())
        self._transports = self._sender.connect(peers, model_bytes, address, self._connections)

    def write(self, weight: Weight) -> None:
        dtype, room = self._specs[weight.name].dtype, next(iter(self._transports)).slot_bytes
        flat, step = weight.tensor.detach().reshape(-1), room // dtype.itemsize
        for start in range(0, max(len(flat), 1), step):
            stop = min(start + step, len(flat))
            piece = Piece(weight.name, [*weight.tensor.shape], dtype_name(dtype), weight.adapted, start, stop)
            if self._size + piece.nbytes > room:
                self._flush()
            with devices.inference_mode():  # also permits writing to a slot that was made in that mode
                piece.view(self._free_bucket(), self._size).copy_(flat[start:stop])
            self._pieces.append(piece)
            self._size += piece.nbytes

    def drain(self) -> None:
        """Returns once the peers have the last message."""
        self._flush()
        while self._posted:
            self._posted.popleft()()

    def disconnect(self, *, has_failed: bool) -> None:
        """Once the peers have committed, or have been told to abort."""
        if has_failed:
            self._sender.close()
        self._transports, self._bucket = {}, None
        self._posted.clear()
        self._connections.close()

    def _free_bucket(self) -> Tensor:
        if self._bucket is None:
            while len(self._posted) >= SLOTS - 1:
                self._posted.popleft()()
            self._bucket = next(iter(self._transports)).slot(self._number)
        return self._bucket

    def _flush(self) -> None:
        if self._bucket is None:
            return
        messages, number, size = [], self._number, self._size
        for transport, peers in self._transports.items():
            if (slot := transport.slot(number)) is not self._bucket:
                with devices.inference_mode():
                    slot[:size].copy_(self._bucket[:size])
            messages.append((pack_message(number, self._pieces, transport.send(number, size)), peers))
        self._posted.append(self.post(messages))
        self._bucket, self._pieces, self._number, self._size = None, [], number + 1, 0
