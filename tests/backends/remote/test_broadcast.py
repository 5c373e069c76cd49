"""Only the holder of the admin key takes part in a broadcast. Each port here is that of the test's own server."""

import contextlib
from datetime import timedelta

import psutil
import pytest
import torch

from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.backends.remote.store import RemoteStore
from infer_engines.weights.transfer import broadcast
from swiftlite import InvalidRequestError, UnsupportedError, WeightSyncError, check_parity
from tests.backends.remote.target import ADMIN_KEY
from tests.support import oracle
from tests.support.engines import PATIENCE, probe

LIMIT = timedelta(seconds=PATIENCE)


class Stranger:
    """A second client, which has no key and is the first to reach one side's gloo port.

    That race cannot be won on purpose, so that side is given a real gloo group with the stranger in it. The side
    that is left out gets a group whose broadcasts go nowhere, which is the best that a stranger could hope for.
    """

    def __init__(self, monkeypatch, threads, rank):
        self.received = []
        new_group, store = broadcast._new_group, torch.distributed.HashStore()

        def group_of(transport, _, own_rank, address, timeout):
            if own_rank == rank:
                return Unheard()
            self.acted = threads.submit(lambda: self._act(new_group("gloo", store, rank, address, LIMIT)))
            return new_group(transport, store, own_rank, address, timeout)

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


@pytest.mark.parametrize("place", [broadcast.SENDER, broadcast.RECEIVER], ids=["supplies", "receives"])
def test_stranger_on_a_port_ends_the_update_before_any_weight(server, connect, old, new, monkeypatch, threads, place):
    engine, sent = connect(server, transport="gloo"), []
    with monkeypatch.context() as patch:
        stranger = Stranger(patch, threads, place)
        patch.setattr(broadcast.BroadcastTransport, "send", lambda _, bucket, post: sent.append(bucket))
        with pytest.raises(WeightSyncError, match=r"no weight was sent.*another program has connected"):
            engine.update_weights(new)
        stranger.acted.result(PATIENCE)
    assert bool(stranger.received[0].any()) == (place == broadcast.RECEIVER)  # it really was the peer
    assert (sent, engine.weight_version) == ([], 0)
    oracle.assert_matches(old, probe(engine))
    engine.update_weights(new)
    oracle.assert_matches(new, probe(engine))


def test_store_needs_the_admin_key(serve, exits, post):
    server = serve(api_key="for-all")

    def client(key):
        return exits.enter_context(contextlib.closing(HttpTransport(server.url, None, key, PATIENCE)))

    opened, _ = client(ADMIN_KEY).open(messages.UPDATE, messages.BeginUpdate())
    RemoteStore(client(ADMIN_KEY), opened.update).set("address", b"\x00\xff")
    for key in (None, "for-all"):
        store = RemoteStore(client(key), opened.update)
        with pytest.raises(InvalidRequestError, match="key is missing or wrong"):
            store.set("address", b"mine")
        with pytest.raises(InvalidRequestError, match="key is missing or wrong"):
            store.get("address")
    assert post(server, "/admin/store_set", {"update": opened.update, "key": "address", "base64": "a"})[0] == 400
    assert RemoteStore(client(ADMIN_KEY), opened.update).get("address") == b"\x00\xff"


def test_only_gloo_listens_and_only_during_the_update(server, connect, new):
    def listeners():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    def weights():
        yield from new.state_dict().items()
        opened.extend(listeners() - before)

    engine, before, opened = connect(server, transport="gloo"), listeners(), []
    engine.update_weights(weights())
    assert [address.ip for address in opened] == ["127.0.0.1"] * 2  # one for each side
    assert listeners() == before


def test_bucket_that_was_changed_on_its_way_is_not_written(server, connect, old, new, monkeypatch):
    """Gloo stands in for NCCL and HCCL, whose buckets have the checksum."""
    monkeypatch.setattr(broadcast, "_ONE_CONNECTION", ())
    engine, start = connect(server, transport="gloo"), broadcast.BroadcastTransport._start

    def changed(self, tensor):
        if len(tensor) > broadcast._PASSWORD_BYTES:
            tensor[1000] ^= 1
        return start(self, tensor)

    with monkeypatch.context() as patch:
        patch.setattr(broadcast.BroadcastTransport, "_start", changed)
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
