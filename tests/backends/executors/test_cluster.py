"""Replicas on a real Ray cluster of two nodes, on loopback."""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from examples import grpo
from infer_engines import devices
from infer_engines.backends.base import ModelRequest
from infer_engines.executors import replica_group
from infer_engines.executors.backend_spec import BackendSpec
from infer_engines.executors.ray_actor import Actor
from infer_engines.executors.ray_cluster import RayExecutor, _broadcast_options
from swiftlite import (
    BackendUnavailableError,
    EngineError,
    InvalidRequestError,
    UnsupportedError,
    check_parity,
    load_engine,
)
from swiftlite.cli import infer
from tests.backends.executors.nodes import cluster_of
from tests.support import models, oracle
from tests.support.engines import ENDLESS, PATIENCE, assert_idle, ids_of, probe, request, rollout, wait_until
from tests.support.programs import SWIFT
from tests.support.servers import COMPLETIONS, deployed
from tests.support.transfers import as_if_afar, interrupted

TRANSPORT = "SWIFTLITE_REPLICA_TRANSPORT"


@pytest.fixture(scope="module")
def address():
    with cluster_of({"num_cpus": 1}, {"num_cpus": 1}) as address, pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ADDRESS", address)
        yield address


def actors():
    """The process of each, by its node."""
    import ray

    alive = [actor for actor in ray._private.state.actors().values() if actor["State"] == "ALIVE"]
    return {actor["Address"]["NodeID"]: psutil.Process(actor["Pid"]) for actor in alive}


def test_grpo_example(address, checkpoint, monkeypatch, capsys):
    nodes = set()

    def reward(text, *_):  # a random model never gets a sum right
        nodes.update(actors())
        return float(len(text))

    monkeypatch.setattr(grpo, "reward", reward)
    grpo.main(["--replicas", "2", "--model", checkpoint, "--steps", "3"])
    rows = [line.split() for line in capsys.readouterr().out.split("\n") if " -> " in line]
    assert [float(row[4]) < grpo.MAX_GAP for row in rows] == [True] * 3
    assert len(nodes) == 2


def test_replica_killed_in_mid_batch_loses_nothing_and_comes_back_current(address, checkpoint, load, threads, caplog):
    trained = models.tiny(seed=1)
    requests, config = [request(seed=seed) for seed in range(8)], rollout(n=2, max_tokens=120)
    expected = load(trained).infer(requests, config)
    engine = load(checkpoint, replicas=2)
    is_main_thread = engine.core.backend._group.on_all(lambda _: threading.current_thread() is threading.main_thread())
    assert is_main_thread == [True] * 2  # a backend needs all its calls on one thread
    engine.update_weights(trained)
    assert engine.core.backend._group.sender.used == ["shared_memory"] * 2
    victim, survivor = actors().values()
    answered = threads.submit(engine.infer, requests, config)
    # A sum, since one replica may finish before the other has begun.
    wait_until(lambda: sum(task.tokens for task in [*engine.core.loop._started.values()]) > 20 * len(requests))
    victim.kill()
    assert ids_of(answered.result(PATIENCE)) == ids_of(expected)
    assert "Its requests go to the others" in caplog.text
    assert_idle(engine)

    wait_until(lambda: "is back" in caplog.text)
    survivor.kill()
    oracle.assert_matches(trained, probe(engine))
    assert check_parity(engine, trained).weights_match

    stream = engine.stream(request(), ENDLESS)
    next(stream)
    processes = actors().values()
    engine.close()
    assert [*stream][-1].choices[0].finish_reason == "abort"
    assert not psutil.wait_procs(processes, PATIENCE)[1]


def test_replica_killed_in_a_broadcast_leaves_the_other_with_all_of_it(address, checkpoint, load, monkeypatch, caplog):
    """Faked: that the nodes are other machines."""
    monkeypatch.setattr(replica_group, "BUCKET_BYTES", 1 << 16)
    as_if_afar(monkeypatch)
    engine, groups = load(checkpoint, replicas=2), []
    sender = engine.core.backend._group.sender

    def update(seed, action=lambda: None):
        def midway():
            groups.append(sender._group.id)
            action()

        trained = models.tiny(seed=seed)
        engine.update_weights(interrupted(trained, midway, before="model.layers.1.self_attn.q_proj.weight"))
        assert (sender.used, check_parity(engine, trained).weights_match) == (["broadcast"] * 2, True)

    update(1)
    victim, survivor = actors().values()
    update(2, victim.kill)
    wait_until(lambda: "is back" in caplog.text)
    update(3)
    assert groups[0] == groups[1] != groups[2]
    assert survivor in actors().values()


@pytest.mark.parametrize(
    ("variables", "collective"),
    [({}, None), ({"RAY_USE_TLS": "1"}, "ray"), ({TRANSPORT: "ray"}, "ray"), ({TRANSPORT: "gloo"}, "gloo")],
)
def test_cluster_chooses_the_transport(monkeypatch, variables, collective):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert getattr(_broadcast_options(), "collective", "ray") == collective
    for value, kind in (("mpi", InvalidRequestError), ("hccl", UnsupportedError)):
        monkeypatch.setenv(TRANSPORT, value)
        with pytest.raises(kind, match=value):
            _broadcast_options()


def test_replica_has_its_place_before_it_imports_torch():
    subprocess.run(
        [sys.executable, "-c", f"import sys, {Actor.__module__}; assert 'torch' not in sys.modules"], check=True
    )


def test_slow_node_is_not_taken_for_a_full_cluster(address, monkeypatch, tmp_path):
    """Faked: a node whose imports take an hour, and then fail."""
    an_hour_later = tmp_path / "later"

    class Slow(Actor):
        def begin(self, threads):
            time.sleep(2)
            an_hour_later.touch()
            time.sleep(1)
            raise ImportError("No module named 'torch'")

    clock = SimpleNamespace(monotonic=lambda: 3600 * an_hour_later.exists())
    monkeypatch.setattr("infer_engines.executors.ray_cluster.Actor", Slow)
    monkeypatch.setattr("infer_engines.executors.ray_cluster.time", clock)
    with closing(RayExecutor()) as executor:
        executor.place(1, "cpu", 1, {})
        with pytest.raises(EngineError, match=r"(?s)installed on each node.*No module named 'torch'"):
            executor.start(threading.Event())


def test_replicas_are_told_their_share_of_the_gpus_that_ray_gives_them(monkeypatch):
    """Faked: two GPUs, which Ray only counts, with the trainer on the second."""
    monkeypatch.setattr(devices, "indices_in_use", lambda kind: [1])
    spec = BackendSpec(print, ModelRequest("name", None, "auto", "cuda", None, None, False), {}, {})
    with cluster_of({"num_cpus": 4, "num_gpus": 2}) as gpus, monkeypatch.context() as patch:
        patch.setenv("RAY_ADDRESS", gpus)
        with closing(RayExecutor()) as executor:
            executor.place(2, "cuda", 1, {"num_gpus": 0.75})
            executor.share_memory(spec.request, "cuda")
            shares = {}
            for handle in [executor.start(threading.Event()) for _ in range(2)]:
                with executor.loading(handle, spec) as placed:
                    gpu = handle.send(lambda _: os.environ["CUDA_VISIBLE_DEVICES"]).result()
                    shares[gpu] = placed.request.memory_share
    assert shares == {"0": 0.75, "1": 0.25}


def test_job_on_replicas_answers_as_on_one_engine(address, checkpoint, tmp_path):
    rows = [{"query": f"What is {number} + 1?", "response": "2"} for number in range(4)]
    (dataset := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    job = ["--model", checkpoint, "--val_dataset", dataset, "--max_new_tokens", "4", "--torch_dtype", "float32"]
    one, replicated = tmp_path / "one.jsonl", tmp_path / "replicated.jsonl"
    assert infer.run([*map(str, job), "--result_path", str(one)]) == 0
    command = [SWIFT, "eval", *job, "--result_path", replicated, "--metric", "acc", "--replicas", "2"]
    subprocess.run(command, check=True, timeout=2 * PATIENCE)
    answers = [[json.loads(line)["response"] for line in path.read_text().splitlines()] for path in (one, replicated)]
    assert answers[0] == answers[1]


def test_server_on_replicas(address, checkpoint, reference):
    with deployed(checkpoint, "--torch_dtype", "float32", "--replicas", "2", "--max_batch_size", "1") as server:
        body = {"prompt": [70, 80], "max_tokens": 4, "logprobs": 0, "return_token_ids": True}
        [choice] = server.post(COMPLETIONS, body).json()["choices"]
        expected = oracle.logprobs(reference, [70, 80], choice["token_ids"]).tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=oracle.TOLERANCE)
        assert server.is_idle()
    assert server.process.returncode == 0


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        ({"replicas": 2, "ray_options": {"num_gpu": 1}}, InvalidRequestError, "num_gpu"),
        ({"replicas": 2, "device": "cuda"}, BackendUnavailableError, "room for 0 of 2"),
        ({"replicas": 3, "ray_options": {"num_cpus": 1}}, BackendUnavailableError, "room for 2 of 3"),
    ],
)
def test_refusals(address, checkpoint, options, kind, cause):
    with pytest.raises(kind, match=cause):
        load_engine(checkpoint, **options)


@pytest.mark.parametrize(
    ("nodes", "count", "each", "kind", "needs"),
    [
        ([{"CPU": 8}, {"CPU": 4}], 3, 1, "cpu", {"CPU": 4}),
        ([{"CPU": 2}], 4, 1, "cpu", {"CPU": 0.5}),
        ([{"CPU": 8}, {"CPU": 8, "GPU": 4}], 2, 2, "cuda", {"CPU": 1, "GPU": 2}),
        ([{"CPU": 8, "NPU": 2}], 2, 1, "npu", {"CPU": 1, "NPU": 1}),
    ],
)
def test_placement_by_accelerator(address, monkeypatch, nodes, count, each, kind, needs):
    """Faked: the nodes' hardware."""
    monkeypatch.setattr("ray.nodes", lambda: [{"Resources": node, "Alive": True} for node in nodes])
    with closing(RayExecutor()) as executor:
        assert (executor.place(count, "auto", each, {}), executor._needs) == (kind, needs)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
