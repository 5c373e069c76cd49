"""A sender and its receivers in one process, with real shared memory and real gloo. Faked: the CUDA driver."""

import contextlib
import ctypes
import errno
import os
import stat
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from infer_engines.lora import Weight
from infer_engines.weights.layout import WeightSpec
from infer_engines.weights.transfer import broadcast, cuda_ipc
from infer_engines.weights.transfer.buckets import PAGE_BYTES, SLOTS, Piece, pack_message
from infer_engines.weights.transfer.receiver import Offer, Receiver
from infer_engines.weights.transfer.sender import BroadcastOptions, BucketWriter, Sender
from infer_engines.weights.transfer.shared_memory import SharedMemory
from infer_engines.weights.transfer.writer import write_all
from swiftlite import WeightSyncError
from tests.support.engines import PATIENCE
from tests.support.transfers import shared_memories

LOOPBACK = "127.0.0.1"


def nowhere(blank):
    return None


class Peer:
    """It is as slow as a receiver may be, so a slot that is filled too early shows in its weights."""

    def __init__(self, *, is_near=True, may_join=True):
        self.is_near, self.may_join, self.groups, self.invitations = is_near, may_join, {}, []

    def begin(self):
        self.receiver, self.inbox, self.weights = Receiver(self.groups), [], {}

    def attach(self, offer):
        return self.receiver.attach(offer if self.is_near else replace(offer, memory=None))

    def join(self, invitation):
        self.leave()
        self.invitations.append(invitation)
        self.groups[invitation.group] = broadcast.Group(invitation, LOOPBACK if self.may_join else "not an address")

    def exchange(self, group, entries):
        return self.groups[group].exchange(entries)

    def leave(self):
        while self.groups:
            self.groups.popitem()[1].close()

    def take(self, weights):
        self.weights |= {weight.name: replace(weight, tensor=weight.tensor.clone()) for weight in weights}


class Writer(BucketWriter):
    def __init__(self, sender, specs, peers):
        super().__init__(sender, specs)
        self.peers, self.longest = peers, 0

    def begin(self):
        for peer in self.peers:
            peer.begin()
        self.connect(self.peers, LOOPBACK)

    def post(self, messages):
        for message, peers in messages:
            self.longest = max(self.longest, len(message))
            for peer in peers:
                peer.inbox.append(message)
        return self.deliver if self._number else lambda: None

    def deliver(self):
        for peer in self.peers:
            peer.take(peer.receiver.receive(peer.inbox.pop(0), nowhere))

    def commit(self):
        self.drain()
        self.deliver()
        for peer in self.peers:
            peer.take(peer.receiver.finish(nowhere))
            peer.receiver.close()
        self.disconnect(has_failed=False)
        return 0


@pytest.fixture
def send():
    """Sends tensors of many kinds, and checks each bit that every peer has got. Returns their transports."""
    sender, met, generator = Sender(PAGE_BYTES, BroadcastOptions(None, PATIENCE)), set(), torch.Generator()

    def send(*peers):
        met.update(peers)
        shapes = {"scalar": (), "empty": (0, 3), "odd": (7,), "large": (70, 99), "full": (1024,), "last": (5, 3)}
        tensors = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        tensors |= {"cast": tensors["large"].T, "ids": torch.arange(1001), "mask": tensors["odd"] > 0}
        expected = tensors | {"cast": tensors["cast"].bfloat16()}
        specs = {name: WeightSpec(tensor.shape, tensor.dtype, name) for name, tensor in expected.items()}
        weights = (Weight(name, tensor, adapted=name == "large") for name, tensor in tensors.items())
        write_all(writer := Writer(sender, specs, peers), weights)
        for peer in peers:
            arrived = {name: weight.tensor for name, weight in peer.weights.items()}
            torch.testing.assert_close(arrived, expected, rtol=0, atol=0)
            assert [name for name, weight in peer.weights.items() if weight.adapted] == ["large"]
        assert (writer.longest > PAGE_BYTES) == ("messages" in sender.used)
        return sender.used

    send.sender = sender
    yield send
    sender.close()
    for peer in met:
        peer.leave()


def test_near_peers_share_memory_and_the_others_a_group_that_lasts_while_they_do(send):
    near, far, farther, replacement = Peer(), *(Peer(is_near=False) for _ in range(3))
    for _ in range(2):
        assert send(far, near, farther) == ["broadcast", "shared_memory", "broadcast"]
    assert [len(peer.invitations) for peer in (near, far, farther)] == [0, 1, 1]
    assert send(far, replacement) == ["broadcast"] * 2
    far.leave()
    assert send(far, replacement) == ["broadcast"] * 2
    assert len({invitation.secret for invitation in far.invitations}) == 3


def test_group_that_cannot_be_formed_is_tried_once(send, caplog):
    peers = Peer(is_near=False), Peer(is_near=False, may_join=False), Peer()
    for _ in range(2):
        assert send(*peers) == ["messages", "messages", "shared_memory"]
    assert ["did not reach each other by gloo" in record.message for record in caplog.records] == [True]


@pytest.mark.parametrize(
    ("gpus", "collective"), [("abc", "nccl"), ("abb", "gloo"), ("aab", "gloo"), (["a", "b", None], "gloo")]
)
def test_nccl_is_chosen_only_if_each_member_has_a_gpu_of_its_own(send, monkeypatch, gpus, collective):
    """Faked: the GPUs' ids. There is no NCCL here, so that group fails, and messages serve."""
    answers = iter(gpus)
    monkeypatch.setattr(broadcast, "nccl_gpu", lambda device: next(answers, None))
    used = send(peer := Peer(is_near=False), Peer(is_near=False))
    assert (peer.invitations[0].collective, used[0]) == (collective, {"gloo": "broadcast"}.get(collective, "messages"))


def test_memory_has_no_file_and_goes_with_the_sender(send):
    before = shared_memories()
    send(Peer())
    assert len(shared_memories() - before) == 1
    assert not [*Path("/dev/shm").glob("*swiftlite*")]
    send.sender.close()
    assert shared_memories() <= before


def test_lack_of_memory_is_found_before_any_page_is_touched(send, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    send.sender._options = None
    assert send(Peer()) == ["messages"]


def test_only_the_senders_own_memory_proves_that_it_is_near(tmp_path):
    memory, other = SharedMemory(PAGE_BYTES), SharedMemory(PAGE_BYTES)
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "file").write_bytes(bytes(SLOTS * PAGE_BYTES))
    with (tmp_path / "file").open("r+b") as file, open(tmp_path / "pipe", "r+b", buffering=0) as pipe:  # noqa: PTH123
        numbers = other.handle.descriptor, file.fileno(), pipe.fileno(), 10**6
        offers = [Offer(PAGE_BYTES, replace(memory.handle, descriptor=number)) for number in numbers]
        offers += [Offer(PAGE_BYTES, replace(memory.handle, pid=0)), Offer(2 * PAGE_BYTES, memory.handle)]
        assert {Receiver({}).attach(offer).transport for offer in offers} == {"messages"}
    assert Receiver({}).attach(Offer(PAGE_BYTES, memory.handle)).transport == "shared_memory"


def test_no_other_user_or_program_that_we_start_can_read_the_memory():
    memory = SharedMemory(PAGE_BYTES)
    descriptor = memory.handle.descriptor
    assert (stat.S_IMODE(os.fstat(descriptor).st_mode), os.get_inheritable(descriptor)) == (0o600, False)
    if os.getuid() == 0:  # who alone can be another user
        command = ["cat", f"/proc/{os.getpid()}/fd/{descriptor}"]
        read = [len(subprocess.run(command, user=user, capture_output=True).stdout) for user in (0, 65534)]
        assert read == [SLOTS * PAGE_BYTES, 0]


class Driver:
    """The functions of `cuda.h`, over host memory. ctypes converts their arguments as it does for the real ones."""

    def __init__(self):
        self.allocated, self.opened, self.error, self.offset = {}, [], 0, 0
        pointer, size, handle = ctypes.c_uint64, ctypes.c_size_t, cuda_ipc._IpcMemHandle
        for name, function, kinds in [
            ("cuMemAlloc_v2", self._allocate, [ctypes.POINTER(pointer), size]),
            ("cuMemFree_v2", self.allocated.pop, [pointer]),
            ("cuMemcpyDtoD_v2", ctypes.memmove, [pointer, pointer, size]),
            ("cuIpcGetMemHandle", self._export, [ctypes.POINTER(handle), pointer]),
            ("cuIpcOpenMemHandle_v2", self._open, [ctypes.POINTER(pointer), handle, ctypes.c_uint]),
            ("cuIpcCloseMemHandle", self.opened.remove, [pointer]),
        ]:
            setattr(self, name, ctypes.CFUNCTYPE(ctypes.c_int, *kinds)(self._with_status(function)))

    def _with_status(self, function):
        def call(*arguments):
            if function == self._open and self.error:
                return self.error
            function(*arguments)
            return 0

        return call

    def _allocate(self, address, size):
        memory = ctypes.create_string_buffer(size)
        address[0] = ctypes.addressof(memory)
        self.allocated[address[0]] = memory

    def _export(self, handle, address):
        handle[0].reserved[-8:] = address.to_bytes(8)

    def _open(self, address, handle, flags):
        address[0] = int.from_bytes(handle.reserved[-8:]) + self.offset
        self.opened.append(address[0])


@pytest.mark.parametrize(
    ("fault", "used"), [(None, "cuda_ipc"), ("error", "shared_memory"), ("offset", "shared_memory")]
)
def test_gpu_memory_is_shared_with_near_peers_that_find_the_token_in_it(send, monkeypatch, fault, used):
    driver = Driver()
    monkeypatch.setattr(cuda_ipc, "_driver", lambda: driver)
    monkeypatch.setattr(cuda_ipc.devices, "is_cuda", lambda device: True)
    if fault:
        setattr(driver, fault, 1)
    assert send(Peer(), Peer(is_near=False), Peer()) == [used, "broadcast", used]
    assert (driver.allocated, driver.opened) == ({}, [])


def bucket(*pieces, number=0, size=16):
    return pack_message(
        number, [Piece("a", [8], "float32", False, 0, 4)._replace(**each) for each in pieces], bytes(size)
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([b"not JSON"], "names and shapes"),
        ([bucket({"shape": [-1]})], "names and shapes"),
        ([bucket({"stop": 9})], "names and shapes"),
        ([bucket({"shape": [2**40]})], "over the limit"),
        ([bucket({}, size=12)], "has 12 bytes"),
        ([bucket({}), bucket({})], "bucket 0 came in the place of bucket 1"),
        ([bucket({"start": 4, "stop": 8})], "do not follow"),
        ([bucket({}), bucket({"name": "b", "start": 4, "stop": 8}, number=1)], "do not follow"),
        ([bucket({})], "ended in the middle of a"),
    ],
)
def test_bad_bucket_gives_no_weight(messages, cause):
    def weights(receiver):
        for message in messages:
            yield from receiver.receive(message, nowhere)
        yield from receiver.finish(nowhere)

    with contextlib.closing(Receiver({}, max_bytes=1 << 20)) as receiver, pytest.raises(WeightSyncError, match=cause):
        next(weights(receiver))
