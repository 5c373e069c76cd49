"""The cluster that an engine starts when there is none."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import psutil
import pytest
import ray
from ray._private import ray_constants

from infer_engines.executors import ray_cluster
from swiftlite import BackendUnavailableError, EngineError
from tests.support import models, oracle
from tests.support.engines import PATIENCE, probe


def assert_closed_to_other_users():
    """A second client differs from the first only in the token, which is in a file of the user's own."""
    folder = Path(ray._private.worker.global_worker.node.get_session_dir_path())
    assert any(parent.stat().st_mode & 0o077 == 0 for parent in folder.parents[:2])
    address = ray.get_runtime_context().gcs_address
    program = f"from ray._raylet import GcsClient; GcsClient(address={address!r}).internal_kv_keys(b'', None)"

    def ask(**variables):
        command = [sys.executable, "-c", program]
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE)

    assert ask().returncode == 0
    assert "AuthenticationError" in ask(RAY_AUTH_TOKEN="0" * 64).stderr


def test_release_that_asks_for_no_token_starts_no_cluster(load, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray, "__version__", "2.48.0")
    with pytest.raises(BackendUnavailableError, match=r"ray 2\.48\.0 .* upgrade"):
        load(models.tiny(), replicas=1)
    assert not ray.is_initialized()


def test_it_stays_on_loopback_and_ends_with_the_engine(load, monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    handler, before = signal.getsignal(signal.SIGTERM), set(psutil.Process().children(recursive=True))
    allowed_other_nodes = ray_constants.ENABLE_RAY_CLUSTER
    policy = models.with_lora(models.tiny(seed=1))
    inherited = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": "1", "TORCHELASTIC_RUN_ID": "x"}
    with mock.patch.dict(os.environ, inherited | {"ASCEND_RT_VISIBLE_DEVICES": "10,8,9"}):
        engine = load(policy, replicas=1)
    [variables] = engine.core.backend._group.on_all(lambda _: dict(os.environ))
    assert (variables.keys() & inherited.keys(), variables["ASCEND_RT_VISIBLE_DEVICES"]) == (set(), "8,9,10")
    oracle.assert_matches(policy, probe(engine))
    started = set(psutil.Process().children(recursive=True)) - before
    sockets = [each for process in {*started, psutil.Process()} for each in process.net_connections()]
    assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
    assert_closed_to_other_users()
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
