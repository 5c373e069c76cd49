"""What happens when replicas are lost, at moments that the test chooses. Faked: the processes, by threads."""

import contextlib
import gc
import pickle
import threading
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from infer_engines.backends.base import ModelRequest
from infer_engines.engine.core import LocalCore
from infer_engines.engine.engine import Engine
from infer_engines.executors import replica_group, worker_writer
from infer_engines.executors.backend import ExecutorBackend
from infer_engines.executors.backend_spec import spec_for
from infer_engines.executors.worker import Worker
from infer_engines.lora import Weight
from infer_engines.weights.transfer import sender as transfer_sender
from infer_engines.weights.transfer.broadcast import BroadcastError
from infer_engines.weights.transfer.sender import BroadcastOptions
from infer_engines.weights.transfer.writer import InPlaceWriter, write_all
from swiftlite import AdapterRequest, EngineError, WeightSyncError, check_parity
from tests.executors.threads import live, load_in_a_child, load_one_at_a_time
from tests.support import models, oracle
from tests.support.engines import ENDLESS, PATIENCE, assert_idle, probe, request, rollout, wait_until
from tests.support.routing import assert_recorded
from tests.support.transfers import as_if_afar
from tests.support.updates import assert_versions_are_true


def replace(engine, executor, old):
    executor.may_start.set()
    count = len(live(engine))
    old.handle.close()
    engine.stats()
    wait_until(lambda: len(live(engine)) == count and old not in live(engine))


def replace_all(engine, executor):
    """So that every answer afterwards is from a replica that has joined since."""
    for old in live(engine):
        replace(engine, executor, old)


def test_largest_go_first_to_the_least_loaded_and_equal_prompts_stay_together(start, executor):
    engine = start()
    lengths = {0: 10, 1: 20, 2: 30, 3: 50}
    requests = [request(seed=seed) for seed in lengths for _ in range(2)]
    engine.infer(requests, [rollout(n=3, max_tokens=length) for length in lengths.values() for _ in range(2)])
    seed_of = {tuple(request(seed=seed).token_ids): seed for seed in lengths}
    assert sorted(sorted(map(seed_of.get, each.prompts)) for each in executor.started) == [[0, 0, 3, 3], [1, 1, 2, 2]]


def test_requests_wait_for_whichever_replica_has_room_first(start, executor):
    engine = start(max_num_seqs=1)
    with contextlib.closing(engine.stream(request(), ENDLESS)) as endless:
        next(endless)
        engine.infer([request(seed=seed) for seed in range(1, 6)], rollout(max_tokens=2))
    assert sorted(len(each.prompts) for each in executor.started) == [1, 5]


@pytest.mark.parametrize("transport", ["shared_memory", "broadcast", "messages"])
def test_update_is_sent_once_and_survives_a_loss_in_its_midst(start, executor, monkeypatch, transport):
    monkeypatch.setattr(worker_writer, "_SMALL_BYTES", 1000)
    executor.broadcast = BroadcastOptions(None, PATIENCE) if transport == "broadcast" else None
    if transport != "shared_memory":
        as_if_afar(monkeypatch)
    engine, trained = start(3), models.tiny(seed=1)
    sender = engine.core.backend._group.sender

    def is_at_its_second_bucket(thread, message):
        return thread is executor.started[1] and [method for method, *_ in thread.received].count(Worker.write) == 2

    executor.dies_on = is_at_its_second_bucket
    report = engine.update_weights(trained)
    assert executor.started[1].received[-1][0] is Worker.write
    assert (sender.used, report.bytes) == ([transport] * 3, sum(each.nbytes for each in trained.parameters()))
    # The replicas that a broken broadcast has left behind get the update again, and here that is in messages.
    assert executor.shared / report.bytes == pytest.approx(int(transport != "shared_memory"), abs=0.01)
    assert (len(live(engine)), check_parity(engine, trained).weights_match) == (2, True)

    executor.may_start.set()
    wait_until(lambda: len(live(engine)) == 3)
    executor.dies_on, executor.shared = lambda thread, message: False, 0
    engine.update_weights(trained := models.tiny(seed=2))
    assert executor.shared / report.bytes == pytest.approx(int(transport == "messages"), abs=0.01)
    assert (sender.used, check_parity(engine, trained).weights_match) == ([transport] * 3, True)


@pytest.mark.parametrize(
    ("transport", "collective", "fatal"),
    [
        ("shared_memory", None, Worker.begin_write),
        ("shared_memory", "gloo", Worker.attach),
        ("broadcast", None, Worker.join),
        ("broadcast", "gloo", Worker.exchange),
    ],
)
def test_replica_that_is_lost_before_the_first_bucket_costs_the_others_nothing(
    start, executor, monkeypatch, caplog, transport, collective, fatal
):
    executor.broadcast = BroadcastOptions(collective, PATIENCE)
    if transport == "broadcast":
        as_if_afar(monkeypatch)
    engine, trained = start(), models.tiny(seed=1)
    executor.dies_on = lambda thread, message: thread is executor.started[1] and message[0] is fatal
    engine.update_weights(trained)
    assert (engine.core.backend._group.sender.used, executor.shared) == ([transport], 0)
    assert "did not reach each other" not in caplog.text
    assert (len(live(engine)), check_parity(engine, trained).weights_match) == (1, True)


@pytest.mark.parametrize("fatal", [Worker.begin_write, Worker.commit_write])
def test_update_survives_the_loss_of_the_only_replica_that_was_left_behind(start, executor, fatal):
    engine, trained = start(), models.tiny(seed=1)
    unlucky = executor.started[1]

    def broken(*_):
        raise BroadcastError("the connection was reset")
        yield

    def dies_on(thread, message):
        if thread is unlucky and message[0] is Worker.attach:
            thread.worker._receiver.receive = broken
        return thread is unlucky and [method for method, *_ in thread.received].count(fatal) == 2

    executor.dies_on = dies_on
    report = engine.update_weights(trained)
    assert (len(live(engine)), report.bytes) == (1, sum(each.nbytes for each in trained.parameters()))
    oracle.assert_matches(trained, probe(engine))


def test_replica_is_restored_without_the_trainers_gpu(start, executor, monkeypatch):
    """That happens at any moment of a training step, also while a CUDA graph is being captured. Faked: the GPU."""
    engine, trained, used = start(), models.tiny(seed=1), []
    engine.update_weights(trained)

    def full_gpu(*given):
        used.append(given)
        raise OSError("out of memory")

    on_a_gpu = SimpleNamespace(is_cuda=lambda device: True, inference_mode=torch.inference_mode)
    monkeypatch.setattr(transfer_sender, "devices", on_a_gpu)
    monkeypatch.setattr(transfer_sender, "CudaIpcTransport", full_gpu)
    replace_all(engine, executor)
    assert (used, check_parity(engine, trained).weights_match) == ([], True)


def test_copy_that_restores_a_replica_is_one_model_in_the_same_memory(start):
    engine, places = start(1), []
    for seed in (1, 2):
        report = engine.update_weights(models.tiny(seed=seed))
        copy = [weight.tensor for weight in engine.core.backend._group.written.values()]
        places.append(copy)
    assert sum(tensor.nbytes for tensor in copy) == report.bytes
    assert all(first is second for first, second in zip(*places, strict=True))


def record_writer_calls(worker):
    """Returns a list, to which its backend's writers add each call but `write`."""
    calls, weight_writer = [], worker._backend.weight_writer

    def recorded(method):
        return lambda: calls.append(method.__name__) or method()

    def recording():
        writer = weight_writer()
        writer.begin, writer.commit, writer.abort = map(recorded, (writer.begin, writer.commit, writer.abort))
        return writer

    worker._backend.weight_writer = recording
    return calls


def test_update_that_fails_half_way_is_aborted_everywhere_and_a_complete_one_mends_it(start, executor):
    engine, trained = start(), models.tiny(seed=1)
    calls = [record_writer_calls(each.worker) for each in executor.started]

    def all_but_the_last():
        yield from [*models.tiny(seed=2).state_dict().items()][:-1]
        raise OSError("the trainer's disk is gone")

    with pytest.raises(WeightSyncError, match="disk is gone"):
        engine.update_weights(all_but_the_last())
    assert all(any(message[0] is Worker.write for message in each.received) for each in executor.started)
    with pytest.raises(WeightSyncError, match="failed part-way"):
        probe(engine)
    engine.update_weights(trained)
    assert calls == [["begin", "abort", "begin", "commit"]] * 2
    assert check_parity(engine, trained).weights_match
    replace_all(engine, executor)
    oracle.assert_matches(trained, probe(engine))


def test_worker_that_is_closed_in_an_update_aborts_it(start, executor):
    [replica] = live(start(1))
    calls = record_writer_calls(replica.handle.worker)
    replica.call(Worker.begin_write)
    replica.call(Worker.close)
    assert calls == ["begin", "abort"]


def test_replica_joins_with_every_update_and_adapter(start, executor):
    engine, trained = start(), models.tiny(seed=1)
    engine.update_weights(models.tiny(seed=2))
    engine.update_weights(trained)
    trained.model.norm.weight.data.mul_(0.5)
    engine.update_weights({"model.norm.weight": trained.model.norm.weight}, partial=True)
    policy = models.with_lora(pickle.loads(pickle.dumps(trained)))
    engine.update_weights(policy, adapter="policy")
    replace_all(engine, executor)
    oracle.assert_matches(trained, probe(engine))
    oracle.assert_matches(policy, probe(engine, "policy"))
    assert check_parity(engine, policy, adapter_request=AdapterRequest("policy")).weights_match


def test_replica_joins_with_the_default_adapter_and_a_trainers_frequencies(start, executor):
    engine, policy = start(), models.with_lora(models.tiny(seed=1).bfloat16().float())
    engine.update_weights(policy, merge_lora=False)
    replace_all(engine, executor)
    oracle.assert_matches(policy, engine.infer([request(600)], rollout()))


def test_replicas_keep_the_adapter_of_a_peft_checkpoint_apart(start, executor, checkpoint, reference, tmp_path):
    policy = models.with_lora(AutoModelForCausalLM.from_pretrained(checkpoint))
    policy.save_pretrained(tmp_path)
    engine = start(model=str(tmp_path), merge_lora=False)
    replace_all(engine, executor)
    oracle.assert_matches(policy, probe(engine))
    oracle.assert_matches(reference, probe(engine, "base"))


@pytest.mark.parametrize("discards", [False, True])
def test_replica_joins_untied_like_the_others_although_the_values_are_equal(start, executor, tmp_path, discards):
    engine = start(model=models.save(models.tiny(tie_word_embeddings=True), tmp_path))
    engine.update_weights(trained := models.tiny(seed=1))
    head = trained.lm_head.weight.data.copy_(trained.model.embed_tokens.weight.data)
    engine.sleep(2) if discards else engine.update_weights(trained)
    replace(engine, executor, live(engine)[0])
    if discards:
        engine.update_weights(trained)
        engine.wake_up()
    engine.update_weights({"lm_head.weight": head.mul_(0.5)}, partial=True)
    assert check_parity(engine, trained).mismatched == ()


def test_replica_is_not_untied_by_a_failed_update_that_the_others_never_got(start, executor, tmp_path):
    engine = start(model=models.save(models.tiny(tie_word_embeddings=True), tmp_path))

    def untying():
        yield from models.tiny(seed=2).state_dict().items()  # the end of the head is still in a bucket
        raise OSError("the trainer's disk is gone")

    with pytest.raises(WeightSyncError, match="disk is gone"):
        engine.update_weights(untying())
    replace(engine, executor, live(engine)[0])
    engine.update_weights(trained := models.tiny(seed=1, tie_word_embeddings=True))
    assert check_parity(engine, trained).mismatched == ()


def test_replica_joins_with_the_latest_of_two_tied_names(start, executor, tmp_path):
    engine = start(model=models.save(models.tiny(tie_word_embeddings=True), tmp_path))
    trained = models.tiny(seed=1, tie_word_embeddings=True)
    engine.update_weights(trained)
    trained.lm_head.weight.data.mul_(0.5)
    engine.update_weights({"lm_head.weight": trained.lm_head.weight}, partial=True)
    replace_all(engine, executor)
    oracle.assert_matches(trained, probe(engine))


@pytest.mark.parametrize("level", [1, 2])
def test_replica_joins_asleep(start, executor, level):
    engine, trained = start(), models.tiny(seed=1)
    engine.sleep(level)
    engine.update_weights(trained)
    replace_all(engine, executor)
    assert not any(each.handle.worker._backend.native.worker.cache.layers for each in live(engine))
    replace_all(engine, executor)
    engine.wake_up()
    oracle.assert_matches(trained, probe(engine))


def test_parity_sees_one_replica_that_differs(start, executor, reference):
    engine = start()
    zeros = Weight("model.norm.weight", torch.zeros_like(reference.model.norm.weight))
    write_all(executor.started[1].worker._backend.weight_writer(), [zeros])
    assert check_parity(engine, reference).mismatched == ("model.norm.weight",)


def test_request_that_kills_its_replicas_fails_alone(start, executor, reference):
    engine, deadly = start(4), request(seed=9)
    executor.dies_on = lambda thread, message: tuple(deadly.token_ids) in thread.prompts
    with pytest.raises(EngineError, match="3 replicas were lost"):
        engine.infer([deadly], rollout())
    oracle.assert_matches(reference, probe(engine))


def test_replicas_that_died_while_idle_do_not_count_against_a_request(start, executor, reference):
    engine = start(4)
    for each in live(engine)[:3]:
        each.handle.close()
    oracle.assert_matches(reference, probe(engine))


@pytest.mark.parametrize("load", [load_one_at_a_time, load_in_a_child])
def test_replica_that_dies_while_idle_is_replaced_with_no_call(start, executor, reference, monkeypatch, load):
    monkeypatch.setattr(replica_group, "WATCH_SECONDS", 0.01)
    engine = start(1, load=load)
    [dying] = (
        executor.started if load is load_one_at_a_time else executor.started[0].worker._backend._group.executor.started
    )
    dying.close()
    wait_until(lambda: not live(engine))
    with pytest.raises(EngineError, match="no replica is left"):
        engine.core.check_ready()
    executor.may_start.set()
    wait_until(lambda: live(engine))
    oracle.assert_matches(reference, probe(engine))


def test_engine_that_is_collected_on_one_of_its_own_threads_closes(executor, checkpoint):
    wanted = ModelRequest(checkpoint, None, "float32", "cpu", None, None, False)
    backend = ExecutorBackend(
        executor, spec_for(load_one_at_a_time, wanted, {}, needs_tensors=True), wanted, ["replica 0"]
    )
    last_reference = [Engine(LocalCore(backend))]
    loop = last_reference[0].core.loop
    backend._group._in_background(lambda: (last_reference.clear(), gc.collect()))
    wait_until(lambda: not loop.thread._thread.is_alive())
    assert executor.started[0].is_dead


def test_warning_of_every_replicas_loading_is_logged_once(executor, checkpoint, caplog):
    request = ModelRequest(checkpoint, None, "float32", "cpu", None, None, False)
    spec = spec_for(load_one_at_a_time, request, {"kv_cache_bytes": 1 << 19}, needs_tensors=True)
    ExecutorBackend(executor, spec, request, ["one", "two"]).close()
    [record] = caplog.records
    assert "context" in record.getMessage()
    assert record.thread == threading.get_ident()


def test_adapter_is_shared_once(start, executor):
    report = start(3).update_weights(models.with_lora(models.tiny()), adapter="policy")
    assert report.bytes <= executor.shared < 1.9 * report.bytes


def test_replica_whose_backend_is_broken_does_not_fail_an_update(start, executor):
    engine, trained = start(), models.tiny(seed=1)
    executor.started[0].worker._backend.weight_writer = lambda: InPlaceWriter(lambda weights: 1 / 0)
    engine.update_weights(trained)
    assert len(live(engine)) == 1
    oracle.assert_matches(trained, probe(engine))


def test_replica_does_not_join_from_a_checkpoint_that_has_changed(start, executor, reference, tmp_path, caplog):
    engine = start(model=models.save(reference, tmp_path))
    models.save(models.tiny(seed=1), tmp_path)
    executor.started[0].close()
    executor.may_start.set()
    engine.stats()
    wait_until(lambda: "no longer has the weights" in caplog.text)
    assert len(live(engine)) == 1


def test_abort_reaches_a_worker_that_has_a_job_still_to_be_sent(start, executor):
    engine, is_held, release = start(1), threading.Event(), threading.Event()
    next(running := engine.stream(request(), ENDLESS))
    executor.dies_on = lambda thread, message: is_held.set() or not release.wait(PATIENCE)
    assert is_held.wait(PATIENCE)
    wait_until(
        lambda: engine.core.loop.thread.call(
            lambda: [not step.done() for step, _ in live(engine)[0].steps] == [True] * 2
        )
    )
    unsent = engine.stream(request(seed=1), ENDLESS)
    wait_until(lambda: live(engine)[0]._jobs)
    engine.abort()
    assert [[*stream][-1].choices[0].finish_reason for stream in (running, unsent)] == ["abort"] * 2
    release.set()
    assert_idle(engine)


def test_failed_step_in_a_child_does_not_reach_the_next_request(start, executor, reference):
    executor.restarts = False
    engine = start(1)
    backend = executor.started[0].worker._backend
    backend.step = lambda: 1 / 0
    with pytest.raises(EngineError, match="ZeroDivisionError"):
        probe(engine)
    assert_idle(engine)
    del backend.step
    oracle.assert_matches(reference, probe(engine))


def test_replicas_of_a_backend_that_has_a_child_of_its_own(start):
    engine, trained = start(load=load_in_a_child), models.tiny(seed=1)
    engine.update_weights(trained)
    oracle.assert_matches(trained, probe(engine))
    assert_idle(engine)


def test_with_none_left_callers_get_an_error_until_one_is_back(start, executor, reference):
    engine = start()
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    for each in executor.started:
        each.close()
    for call in (lambda: list(stream), lambda: probe(engine), lambda: engine.update_weights(reference), engine.stats):
        with pytest.raises((EngineError, WeightSyncError), match="no replica is left"):
            call()
    executor.may_start.set()
    wait_until(lambda: live(engine))
    oracle.assert_matches(reference, probe(engine))


def test_replicas_return_routed_experts(start, tmp_path):
    model = models.small("qwen3_moe")
    engine = start(model=models.save(model, tmp_path))
    assert_recorded(model, engine.infer([request(seed=0), request(seed=1)], rollout(n=2, return_routed_experts=True)))


def test_token_that_a_worker_has_in_flight_at_an_update_has_the_old_version(start, reference):
    assert_versions_are_true(start(count=1, overlap=True), reference)
