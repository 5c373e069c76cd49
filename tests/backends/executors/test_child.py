"""A backend in a child process, whatever it does to processes and signals."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from infer_engines.backends.base import ModelRequest
from infer_engines.backends.native.loading import load as load_native
from infer_engines.engine.core import LocalCore
from infer_engines.engine.engine import Engine
from infer_engines.executors import child_process, replica_group
from swiftlite import EngineError, WeightSyncError
from tests.support import models, oracle
from tests.support.engines import ENDLESS, PATIENCE, probe, request, wait_until
from tests.support.transfers import interrupted, shared_memories


def load_unruly(request):
    """It starts a helper that it never ends, and hangs as it closes."""
    child_process.GRACE_SECONDS = 0.5  # in the child, for which it waits once its parent is gone
    subprocess.Popen(["sleep", "600"], close_fds=False)
    backend = load_native(request)
    backend.close = signal.pause
    return backend


def start(checkpoint):
    backend = child_process.in_child(
        "unruly", load_unruly, ModelRequest(checkpoint, None, "float32", "cpu", None, None, False), {}
    )
    return Engine(LocalCore(backend))


def family_of(engine):
    process = psutil.Process(engine.core.backend._group.live[0].handle._process.pid)
    return [process, *process.children(recursive=True)]


def have_ended(processes):
    return all(not each.is_running() or each.status() == psutil.STATUS_ZOMBIE for each in processes)


@pytest.mark.parametrize("ending", ["crash", "crash in an update", "close"])
def test_its_end_reaches_every_waiter_and_all_that_it_started(checkpoint, reference, monkeypatch, ending):
    monkeypatch.setattr(child_process, "GRACE_SECONDS", 0.5)
    monkeypatch.setattr(replica_group, "BUCKET_BYTES", 1 << 16)
    with start(checkpoint) as engine:
        oracle.assert_matches(reference, probe(engine))
        engine.update_weights(trained := models.tiny(seed=1))
        oracle.assert_matches(trained, probe(engine))
        assert engine.core.backend._group.sender.used == ["shared_memory"]
        assert not shared_memories(family_of(engine)[0].pid)
        family, stream = family_of(engine), engine.stream(request(), ENDLESS)
        scratch = Path(family[0].environ()["TMPDIR"])
        assert any(scratch.iterdir())
        next(stream)
        if ending == "crash":
            family[0].kill()
            for call in (lambda: list(stream), lambda: probe(engine)):
                with pytest.raises(EngineError, match="unruly backend has ended: it was killed by SIGKILL"):
                    call()
        elif ending == "crash in an update":
            with pytest.raises(EngineError, match="killed by SIGKILL"):
                engine.update_weights(interrupted(reference, family[0].kill), in_flight="keep")
            with pytest.raises(WeightSyncError, match="failed part-way"):
                list(stream)
        else:
            engine.close()
            assert [*stream][-1].choices[0].finish_reason == "abort"
        assert len(family) > 1
        wait_until(lambda: have_ended(family) and not scratch.exists())


def test_it_does_not_outlive_a_parent_that_is_killed(checkpoint):
    code = f"""
from {__name__} import family_of, start
engine = start({checkpoint!r})
print("pids", *(each.pid for each in family_of(engine)), flush=True)
input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        pids = next(line for line in parent.stdout if line.startswith("pids")).split()[1:]
        family = [psutil.Process(int(pid)) for pid in pids]
        assert os.getpgid(family[0].pid) != os.getpgid(parent.pid)  # or Ctrl-C would reach it
        parent.kill()
        parent.wait(PATIENCE)
    wait_until(lambda: have_ended(family))
