"""Updates over a connection that can break, from several clients, and by broadcast."""

import io
import json
import threading
import time

import psutil
import pytest
import torch

from infer_engines import devices
from infer_engines.backends.remote import messages
from infer_engines.backends.remote.http import HttpTransport
from infer_engines.weights.transfer import receiver
from infer_engines.weights.transfer.writer import InPlaceWriter
from swiftlite import AdapterRequest, EngineError, UnsupportedError, WeightSyncError, check_parity
from tests.backends.remote.conftest import TRANSPORTS, before_each_step
from tests.backends.remote.target import ADMIN_KEY
from tests.support import models, oracle
from tests.support.engines import ENDLESS, PATIENCE, probe, request, rollout, wait_until
from tests.support.transfers import as_if_afar, interrupted, shared_memories

BUCKET = 1 << 16
EMBEDDING = 1024 * 64 * 4  # the first tensor, which is cut into pieces


@pytest.mark.parametrize("after", [5000, 2 * BUCKET, EMBEDDING + 20_000, 2 * EMBEDDING + 100_000])
def test_connection_cut_midway(server, proxy, connect, old, new, after):
    engine, bystander = connect(proxy, bucket_bytes=BUCKET, shared_memory=False), connect(server)
    proxy.bytes_left = after
    with pytest.raises(WeightSyncError, match="send the update again"):
        engine.update_weights(new)
    for client in (engine, bystander):
        if after < BUCKET:
            oracle.assert_matches(old, probe(client))
        else:
            with pytest.raises(WeightSyncError, match=r"failed part-way.*complete update"):
                probe(client)
    assert engine.weight_version == 0
    assert engine.update_weights(new).version == 1
    oracle.assert_matches(new, probe(bystander))


def test_lost_answer_to_the_commit_leaves_the_new_weights(proxy, connect, new):
    engine = connect(proxy)
    proxy.cut_after = b"/admin/commit"
    with pytest.raises(WeightSyncError, match="send the update again"):
        engine.update_weights(new)
    oracle.assert_matches(new, probe(engine))
    assert engine.weight_version == 1


def test_sender_that_falls_silent_does_not_keep_the_server_paused(server, proxy, connect, old, new, threads):
    engine, bystander = connect(proxy, timeout=2), connect(server)
    calls = []

    def weights():
        pairs = iter(new.state_dict().items())
        yield next(pairs)
        proxy.flowing.clear()
        calls.append(threads.submit(probe, bystander))
        yield from pairs

    with pytest.raises(WeightSyncError, match="silent for timeout=2"):
        engine.update_weights(weights())
    oracle.assert_matches(old, calls[0].result(PATIENCE))


def test_write_that_hangs_on_the_server_times_out(server, connect, new, monkeypatch, exits):
    engine, released = connect(server, timeout=1), threading.Event()
    exits.callback(released.set)
    monkeypatch.setattr(
        server.service.engine.core.backend, "weight_writer", lambda: InPlaceWriter(lambda _: released.wait())
    )
    with pytest.raises(WeightSyncError, match="silent"):
        engine.update_weights(new)


def test_wait_outlasts_the_timeout_while_anothers_request_runs(server, connect, new, threads):
    trainer, other = connect(server, timeout=2), connect(server)
    stream = other.stream(request(), ENDLESS)
    chunks = [next(stream)]
    before_each_step(server, lambda: time.sleep(0.02))
    update = threads.submit(trainer.update_weights, new)
    with pytest.raises(TimeoutError):
        update.result(3)
    other.abort()
    assert update.result(PATIENCE).version == other.weight_version == 1
    assert {version for chunk in [*chunks, *stream] for version in chunk.choices[0].weight_versions} == {0}


@pytest.mark.parametrize("in_flight", ["abort", "keep"])
def test_in_flight_reaches_other_clients(server, connect, new, in_flight):
    trainer, other = connect(server), connect(server)
    stream = other.stream(request(), ENDLESS)
    next(stream)
    trainer.abort()  # which is for its own requests alone
    trainer.update_weights(new, in_flight=in_flight, version=7)
    last = next(c for chunk in stream for c in chunk.choices if c.finish_reason or c.weight_versions != [0])
    assert (last.finish_reason, last.weight_versions) == {"abort": ("abort", []), "keep": (None, [7])}[in_flight]


def test_server_is_the_authority_on_state(server, connect, new):
    trainer, other = connect(server), connect(server, admin_key=None)
    trainer.sleep(2)
    for use in (other.core.check_ready, lambda: probe(other)):
        with pytest.raises(EngineError, match="asleep"):
            use()
    server.service.engine.update_weights(new, version=5)
    server.service.engine.wake_up()
    [response] = probe(other)
    oracle.assert_matches(new, [response])
    assert (other.weight_version, response.choices[0].weight_versions) == (5, [5] * 4)


def test_updates_from_two_clients_never_mix(server, connect, old, new, threads):
    pairs = [(connect(server, bucket_bytes=BUCKET), model) for model in (old, new)]
    for _ in range(3):
        updates = [threads.submit(engine.update_weights, model) for engine, model in pairs]
        versions = [update.result(PATIENCE).version for update in updates]
        engine, model = pairs[versions.index(max(versions))]
        assert abs(versions[0] - versions[1]) == 1
        assert check_parity(engine, model).weights_match


def test_tied_head_that_another_client_has_untied(serve, connect):
    tied, untied = models.small(tie_word_embeddings=True), models.small(seed=1)
    server = serve(tied)
    first, second = connect(server), connect(server)
    assert first.update_weights(tied).bytes == sum(parameter.nbytes for parameter in tied.parameters())
    for engine, model in ((second, untied), (first, tied)):
        engine.update_weights(model.state_dict())
        oracle.assert_matches(model, probe(first))


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_every_bit_arrives(serve, connect, old, dtype, transport):
    engine = connect(serve(dtype=dtype), bucket_bytes=BUCKET, **TRANSPORTS[transport])
    for model in (models.with_lora(models.small(seed=2)), old):
        assert not check_parity(engine, model).weights_match
        engine.update_weights(model)
        assert check_parity(engine, model).weights_match
    assert engine.core.backend.sender.used == [transport]
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(("transport", "used"), [("http", "messages"), ("gloo", "broadcast")])
def test_loopback_address_does_not_prove_that_the_server_is_near(server, connect, new, monkeypatch, transport, used):
    as_if_afar(monkeypatch)
    engine = connect(server, transport=transport)
    engine.update_weights(new)
    assert (engine.core.backend.sender.used, check_parity(engine, new).weights_match) == ([used], True)


def test_pieces_go_straight_into_the_engines_tensor_unless_it_is_tied_to_one_that_has_come(
    serve, connect, new, monkeypatch
):
    assembled, allocate = [], receiver._allocate
    monkeypatch.setattr(receiver, "_allocate", lambda *given: assembled.append(given[0].shape) or allocate(*given))
    engine = connect(serve(models.small(tie_word_embeddings=True)), bucket_bytes=BUCKET)
    for _ in range(2):  # the first unties them
        engine.update_weights(new.state_dict())
        assert (check_parity(engine, new).weights_match, assembled) == (True, [new.lm_head.weight.shape])


def test_closed_client_leaves_no_shared_memory(server, connect, new):
    engine, before = connect(server), shared_memories()
    engine.update_weights(new)
    assert len(shared_memories() - before) == 1
    engine.close()
    assert shared_memories() <= before


def test_trainer_gathers_while_the_server_writes_and_stays_three_buckets_ahead(server, connect, new, monkeypatch):
    """Each tensor fills a bucket. The server's first write ends only once the trainer has read on."""
    tensors, read, ahead = [(name, tensor) for name, tensor in new.state_dict().items() if ".mlp." in name], [], []
    [size] = {tensor.nbytes for _, tensor in tensors}

    def write(weights):
        wait_until(lambda: len(read) >= 4)
        ahead.append(len(read) - len(ahead))
        return 0

    monkeypatch.setattr(server.service.engine.core.backend, "weight_writer", lambda: InPlaceWriter(write))
    connect(server, bucket_bytes=size).update_weights((read.append(each) or each for each in tensors), partial=True)
    assert len(ahead) == len(tensors) > 4
    assert max(ahead) == 4  # one in each slot, and one that waits for a slot


@pytest.mark.parametrize("transport", ["shared_memory", "broadcast"])
def test_update_that_breaks_off(server, proxy, connect, new, transport):
    engine = connect(proxy, bucket_bytes=BUCKET, **TRANSPORTS[transport])
    with pytest.raises(WeightSyncError):
        engine.update_weights(interrupted(new, proxy.cut))
    with pytest.raises(WeightSyncError, match="complete update"):
        probe(engine)
    engine.update_weights(new)
    oracle.assert_matches(new, probe(engine))
    policy = models.with_lora(models.small(seed=1))
    engine.update_weights(policy, adapter="a")
    oracle.assert_matches(policy, probe(engine, "a"))


@pytest.mark.parametrize("transport", ["nccl", "hccl"])
def test_collective_without_its_device_is_refused_at_load(server, connect, transport):
    with pytest.raises(UnsupportedError, match=f"{transport}.*on the trainer"):
        connect(server, transport=transport, device="cpu")


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_memory_is_that_of_a_few_buckets(serve, connect, transport):
    """Of the trainer and the server together, which are one process here."""
    model = models.small(hidden_size=256, intermediate_size=1024, num_hidden_layers=48)
    size = sum(parameter.nbytes for parameter in model.parameters())
    engine, process, seen = connect(serve(model), bucket_bytes=1 << 20, **TRANSPORTS[transport]), psutil.Process(), []

    def weights():
        for name, tensor in model.state_dict().items():
            yield name, tensor + 1
            seen.append(process.memory_info().rss)

    devices.empty_cache(torch.device("cpu"))
    before = process.memory_info().rss
    assert engine.update_weights(weights()).bytes == size > 160 << 20
    assert max(seen) - before < size / 3


def pickled(weights):
    torch.save(weights, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("adapter", [None, "a"])
def test_pickle_is_not_a_bucket(server, connect, post, old, new, adapter):
    transport = HttpTransport(server.url, None, ADMIN_KEY, PATIENCE)
    opened, stream = transport.open(messages.UPDATE, messages.BeginUpdate(adapter=adapter))
    post(server, f"/admin/bucket/{opened.update}", pickled(new.state_dict()))
    status, answer = post(server, "/admin/commit", {"update": opened.update})
    stream.close()
    assert (status, answer["error"]["code"]) == (409, "weight_sync_error")
    assert ("not the safetensors file" if adapter else "not the list of names") in json.dumps(answer)
    oracle.assert_matches(old, probe(connect(server)))


def test_more_adapters_by_path_than_the_server_keeps(server, connect, tmp_path):
    engine, policies = connect(server), [models.with_lora(models.small(), seed) for seed in range(10)]
    requests = [AdapterRequest(f"a{n}", tmp_path / str(n)) for n in range(10)]
    for policy, adapter in zip(policies, requests, strict=True):
        policy.save_pretrained(adapter.path)
    streams = [engine.stream(request(), rollout(max_tokens=1), adapter_request=each) for each in requests * 2]
    for policy, stream in zip(policies * 2, streams, strict=True):
        [[choice]] = [chunk.choices for chunk in stream]
        expected = oracle.logprobs(policy, request().token_ids, choice.token_ids).tolist()
        assert choice.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)
    wait_until(lambda: server.service.admission.admitted == 0)
