"""Real vLLM split between two worker processes. Only the GPUs' transports are faked, in `fake_gpus.py`."""

import signal

import psutil
import pytest
import torch

from infer_engines.backends.vllm import loading, transfer, weights
from infer_engines.weights.transfer import grouping
from swiftlite import EngineError, WeightSyncError, check_parity
from tests.backends.vllm import fake_gpus
from tests.backends.vllm.checks import assert_follows
from tests.support import models, oracle
from tests.support.engines import ENDLESS, probe, request, wait_until

KEYS = "model.layers.0.self_attn.k_proj.weight"


def workers():
    return [child for child in psutil.Process().children() if "Worker" in child.name()]


def test_through_host_memory(start, reference, caplog):
    engine = start(reference, tensor_parallel_size=2, enable_lora=True)
    trained, policy = models.tiny(seed=1), models.with_lora(models.tiny())
    assert_follows(engine, trained, reference)
    assert check_parity(engine, reference).weights_match is None

    engine.update_weights(policy, adapter="a")
    assert "cannot be read back" in caplog.text
    oracle.assert_matches(policy, probe(engine, "a"))
    with pytest.raises(WeightSyncError, match=r"also needs.*o_proj"):
        engine.update_weights({KEYS: trained.state_dict()[KEYS]}, partial=True)
    oracle.assert_matches(reference, probe(engine))

    assert len(workers()) == 2
    engine.close()
    assert not workers()


@pytest.mark.parametrize("transport", ["ipc", "nccl"])
def test_through_vllms_own_transfer(start, checkpoint, reference, monkeypatch, transport):
    def over_fakes(driver):
        driver.on_workers(fake_gpus.install)
        return transfer.transfer_for(driver)

    fake_gpus.install(set_attribute=monkeypatch.setattr)
    monkeypatch.setattr(loading, "_transport", lambda *_: transport)
    monkeypatch.setattr(weights, "transfer_for", over_fakes)
    monkeypatch.setattr(grouping, "BUCKET_BYTES", 1 << 16)
    monkeypatch.setattr(transfer, "reduce_tensor", fake_gpus.reduce_tensor)
    monkeypatch.setattr(transfer, "_gpu", lambda index: torch.device("cpu"))
    engine = start(checkpoint, tensor_parallel_size=2)
    assert_follows(engine, models.tiny(seed=1), reference)

    engine.core.backend._driver.on_workers(fake_gpus.refuse_next_load)
    with pytest.raises(EngineError, match=r"(?s)worker 1.*no room"):
        engine.update_weights(reference)
    with pytest.raises(WeightSyncError, match="complete"):
        probe(engine)
    engine.update_weights(reference)
    oracle.assert_matches(reference, probe(engine))


def test_worker_outlives_ctrl_c_and_its_death_ends_every_wait(start, checkpoint):
    engine = start(checkpoint, distributed_executor_backend="mp")
    [worker] = workers()
    worker.send_signal(signal.SIGINT)
    probe(engine)
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    worker.kill()
    with pytest.raises(EngineError):
        list(stream)
    for call in (engine.core.check_ready, lambda: probe(engine)):
        with pytest.raises(EngineError, match="load a new engine"):
            call()
    engine.close()
    wait_until(lambda: not workers())
