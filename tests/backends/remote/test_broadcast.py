"""Only the holder of the admin key takes part in a broadcast. Each port here is that of the test's own server."""

import threading
from datetime import timedelta

import psutil
import pytest
import torch

from infer_engines.weights.transfer import broadcast
from swiftlite import UnsupportedError, WeightSyncError, check_parity
from swiftlite.server.rpc import operations
from tests.backends.remote.conftest import TRANSPORTS
from tests.support import oracle
from tests.support.engines import PATIENCE, probe, wait_until

GLOO = TRANSPORTS["broadcast"]
RECEIVER = 1
LIMIT = timedelta(seconds=PATIENCE)


class Stranger:
    """A second client, which has no key and is the first to reach one side's gloo port.

    That race cannot be won on purpose, so that side is given a real gloo group with the stranger in it. The side
    that is left out gets a group whose broadcasts go nowhere, which is the best that a stranger could hope for.
    """

    def __init__(self, monkeypatch, threads, rank):
        self.received = []
        new_group, store = broadcast._new_group, torch.distributed.HashStore()

        def group_of(transport, _, own_rank, size, address, timeout):
            if own_rank == rank:
                return Unheard()
            self.acted = threads.submit(lambda: self._act(new_group("gloo", store, rank, size, address, LIMIT)))
            return new_group(transport, store, own_rank, size, address, timeout)

        monkeypatch.setattr(broadcast, "_new_group", group_of)

    def _act(self, group):
        self.group = group  # or its connection would close
        password = torch.zeros(broadcast._PASSWORD_BYTES, dtype=torch.uint8)
        group.broadcast(password, broadcast.SENDER).wait()
        self.received.append(password)


class Unheard:
    def broadcast(self, tensors, options):
        return self

    def wait(self, timeout):
        pass


@pytest.mark.parametrize("place", [broadcast.SENDER, RECEIVER], ids=["supplies", "receives"])
def test_stranger_on_a_port_ends_the_update_before_any_weight(server, connect, old, new, monkeypatch, threads, place):
    engine, sent = connect(server, **GLOO), []
    with monkeypatch.context() as patch:
        stranger = Stranger(patch, threads, place)
        patch.setattr(broadcast.BroadcastTransport, "send", lambda _, number, size: sent.append(number))
        with pytest.raises(WeightSyncError, match=r"no weight was sent.*another program has connected"):
            engine.update_weights(new)
        stranger.acted.result(PATIENCE)
    assert bool(stranger.received[0].any()) == (place == RECEIVER)  # it really was the peer
    assert (sent, engine.weight_version) == ([], 0)
    oracle.assert_matches(old, probe(engine))
    engine.update_weights(new)
    oracle.assert_matches(new, probe(engine))


def test_only_gloo_listens_and_its_group_lasts_until_the_client_closes(server, connect, old, new):
    def listeners():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    engine, before, opened = connect(server, **GLOO), listeners(), []
    for model in (old, new):
        engine.update_weights(model)
        opened.append(listeners() - before)
    assert opened[0] == opened[1]
    assert [address.ip for address in opened[0]] == ["127.0.0.1"] * 2  # one for each side
    engine.close()
    wait_until(lambda: not listeners() - before)


def test_group_is_formed_again_after_the_connection_was_cut(proxy, connect, old, new, monkeypatch):
    engine, groups = connect(proxy, **GLOO), []
    monkeypatch.setattr(operations, "Group", lambda *given: groups.append(broadcast.Group(*given)) or groups[-1])
    engine.update_weights(old)
    proxy.cut()
    wait_until(lambda: not groups[0].is_usable)
    engine.update_weights(new)
    assert [group.is_usable for group in groups] == [False, True]
    oracle.assert_matches(new, probe(engine))


def test_bucket_that_was_changed_on_its_way_is_not_written(server, connect, old, new, monkeypatch):
    """Gloo stands in for NCCL and HCCL, whose buckets have the checksum."""
    monkeypatch.setattr(broadcast, "_ONE_CONNECTION", ())
    engine, start = connect(server, **GLOO), broadcast.Group.start

    def changed(self, number, tensor):
        if threading.current_thread() is threading.main_thread():
            tensor.numpy()[1000] ^= 1
        return start(self, number, tensor)

    with monkeypatch.context() as patch:
        patch.setattr(broadcast.Group, "start", changed)
        with pytest.raises(WeightSyncError, match="not the one that the trainer sent"):
            engine.update_weights(new)
    oracle.assert_matches(old, probe(engine))
    engine.update_weights(new)
    assert check_parity(engine, new).weights_match


def test_checksum_depends_on_each_bit_its_place_and_the_key(monkeypatch):
    monkeypatch.setattr(broadcast, "_BLOCKS_AT_ONCE", 2)
    generator = torch.Generator().manual_seed(0)
    key, other_key = torch.randint(-(2**63), 2**63 - 1, (2, 4), generator=generator)
    flat = torch.randint(256, (48,), dtype=torch.uint8, generator=generator)
    flipped = [flat ^ (mask << bit) for mask in torch.eye(48, dtype=torch.uint8) for bit in range(8)]
    buckets = [flat, flat.roll(4), flat.roll(16), *flipped]
    sums = {broadcast.checksum(bucket, key) for bucket in buckets} | {broadcast.checksum(flat, other_key)}
    assert len(sums) == len(buckets) + 1


def test_nccl_with_a_public_id_is_refused(monkeypatch):
    """The device and torch's NCCL are faked."""
    monkeypatch.setattr(broadcast.devices, "resolve_device", torch.device)
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: True)
    assert broadcast.device_for("nccl", "cuda", "server").type == "cuda"
    monkeypatch.setenv("NCCL_COMM_ID", "127.0.0.1:29500")
    with pytest.raises(UnsupportedError, match="unset NCCL_COMM_ID on the server"):
        broadcast.device_for("nccl", "cuda", "server")
