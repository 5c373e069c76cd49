"""The cluster that an engine starts when there is none."""

import os
import signal

import psutil
import pytest
import ray
from ray._private import ray_constants

from infer_engines.executors import ray_cluster
from swiftlite import BackendUnavailableError, EngineError
from tests.support import models, oracle
from tests.support.engines import PATIENCE, probe


def test_it_stays_on_loopback_and_ends_with_the_engine(load, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    handler, before = signal.getsignal(signal.SIGTERM), set(psutil.Process().children(recursive=True))
    allowed_other_nodes = ray_constants.ENABLE_RAY_CLUSTER
    policy = models.with_lora(models.tiny(seed=1))
    engine = load(policy, replicas=1)
    oracle.assert_matches(policy, probe(engine))
    started = set(psutil.Process().children(recursive=True)) - before
    sockets = [each for process in {*started, psutil.Process()} for each in process.net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert signal.getsignal(signal.SIGTERM) is handler
    assert ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR not in os.environ
    assert ray_constants.ENABLE_RAY_CLUSTER is allowed_other_nodes
    monkeypatch.setattr(ray_cluster, "PLACEMENT_SECONDS", 1)
    with pytest.raises(BackendUnavailableError, match="close an engine that holds them"):
        load(models.tiny(), replicas=1)
    assert probe(engine)
    executor = engine.core.backend._group.executor
    engine.close()
    with pytest.raises(EngineError, match="closed"):
        executor.share(b"the next bucket of an update on another thread")
    assert not ray.is_initialized()
    assert not [each for each in psutil.wait_procs(started, PATIENCE)[1] if each.status() != psutil.STATUS_ZOMBIE]
