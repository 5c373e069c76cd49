"""With `swift deploy` itself, and with a trainer of two ranks."""

import signal

import pytest

from examples import grpo
from swiftlite import EngineError, WeightSyncError
from tests.backends.distributed.conftest import torchrun  # noqa: F401
from tests.backends.remote import ranks, replicas
from tests.backends.remote.target import ADMIN_KEY
from tests.support import oracle
from tests.support.engines import ENDLESS, load_of, probe, request, wait_until
from tests.support.servers import deployed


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


def test_stopped_then_killed(process, connect, reference):
    """The last on this process."""
    impatient, engine = connect(process, timeout=2), connect(process)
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

    def weights():
        for name, tensor in reference.state_dict().items():
            if name == "model.norm.weight":
                process.process.kill()
            yield name, tensor

    with pytest.raises(WeightSyncError, match=r"connection.*failed"):
        engine.update_weights(weights(), in_flight="keep")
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
