"""With `swift deploy` itself, and with a trainer of two ranks."""

import gc
import signal
import subprocess
import sys

import psutil
import pytest

from examples import grpo
from swiftlite import EngineError, WeightSyncError
from tests.backends.distributed.conftest import torchrun  # noqa: F401
from tests.backends.remote import ranks, replicas
from tests.backends.remote.conftest import TRANSPORTS
from tests.backends.remote.target import ADMIN_KEY
from tests.support import oracle
from tests.support.engines import ENDLESS, load_of, probe, request, wait_until
from tests.support.servers import deployed
from tests.support.transfers import interrupted, shared_memories

STALLED_TRAINER = """
import sys
from swiftlite import load_engine
from tests.support import models
from tests.support.transfers import interrupted

engine = load_engine(sys.argv[1], "remote", admin_key=sys.argv[2], bucket_bytes=1 << 16, **{options})
stall = lambda: (print(*engine.core.backend.sender.used, flush=True), input())
engine.update_weights(interrupted(models.tiny(seed=1), stall))
"""


@pytest.fixture(scope="module")
def process(checkpoint):
    with deployed(checkpoint, "--torch_dtype", "float32", variables={"SWIFTLITE_ADMIN_KEY": ADMIN_KEY}) as server:
        yield server


def test_grpo_example_trains_against_it(process, connect, checkpoint, reference, monkeypatch, capsys):
    monkeypatch.setenv("SWIFTLITE_ADMIN_KEY", ADMIN_KEY)
    monkeypatch.setattr(grpo, "reward", lambda text, *_: float(len(text)))  # a random model never gets a sum right
    grpo.main(["--server", process.url, "--model", checkpoint, "--steps", "3"])
    gaps = [float(line.split()[4]) for line in capsys.readouterr().out.split("\n")[1:-1]]
    assert len(gaps) == 3
    assert max(gaps) < grpo.MAX_GAP
    engine = connect(process)
    assert engine.weight_version == 4
    oracle.assert_differs(reference, probe(engine))
    assert "Traceback" not in process.log()


@pytest.mark.parametrize("transport", ["shared_memory", "broadcast"])
def test_trainer_killed_midway(process, connect, reference, transport):
    def held():
        sockets = psutil.Process(process.process.pid).net_connections()
        return len(shared_memories(process.process.pid)) + sum(each.status == psutil.CONN_LISTEN for each in sockets)

    engine, before = connect(process), held()
    command = [sys.executable, "-c", STALLED_TRAINER.format(options=TRANSPORTS[transport]), process.url, ADMIN_KEY]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as trainer:
        assert (trainer.stdout.readline(), held()) == (f"{transport}\n", before + 1)
        trainer.kill()
    with pytest.raises(WeightSyncError, match=r"failed part-way.*complete update"):
        probe(engine)
    wait_until(lambda: held() == before)
    engine.update_weights(reference)
    oracle.assert_matches(reference, probe(engine))


def test_stopped_then_killed(process, connect, reference):
    """The last on this process."""
    impatient, engine = connect(process, timeout=2), connect(process, bucket_bytes=1 << 16)
    stream = impatient.stream(request(), ENDLESS)
    next(stream)
    process.process.send_signal(signal.SIGSTOP)
    try:
        for call in (lambda: list(stream), lambda: probe(impatient), lambda: impatient.update_weights(reference)):
            with pytest.raises((EngineError, WeightSyncError), match="silent for timeout=2"):
                call()
    finally:
        process.process.send_signal(signal.SIGCONT)
    wait_until(lambda: load_of(engine) == 0)

    stream = engine.stream(request(), ENDLESS)
    next(stream)

    before = shared_memories()
    with pytest.raises(WeightSyncError, match=r"connection.*failed"):
        engine.update_weights(interrupted(reference, process.process.kill), in_flight="keep")
    gc.collect()  # the error's frames
    assert (engine.core.backend.sender.used, shared_memories() - before) == (["shared_memory"], set())
    for call in (lambda: list(stream), lambda: probe(engine), engine.stats):
        with pytest.raises(EngineError, match=r"connection.*failed"):
            call()


def test_sharded_ranks_send_one_update_between_them(server, torchrun):  # noqa: F811
    status, output = torchrun("--module", ranks.__name__, server.url)
    assert status == 0, output
    assert server.service.engine.weight_version == 6


def test_replicas_update_each_server_once_a_step(serve, torchrun):  # noqa: F811
    status, output = torchrun("--module", replicas.__name__, serve().url, serve().url)
    assert status == 0, output
