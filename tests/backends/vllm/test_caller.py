"""Starting real vLLM leaves a trainer's process as it was. Only CUDA's streams are faked."""

import contextlib
import gc
import os
import threading

import pytest
import torch

from infer_engines import devices
from infer_engines.backends.vllm.driver import Driver
from tests.backends.vllm.checks import assert_follows
from tests.support import models, oracle
from tests.support.engines import probe


def test_model_that_vllm_runs_with_transformers_classes(start, caplog):
    model = models.small("olmo2")
    engine = start(model, enforce_eager=False)
    assert "enforce_eager=True" in caplog.text
    oracle.assert_matches(model, probe(engine))
    assert_follows(engine, models.small("olmo2", seed=1), model)  # which builds the class again


TF32 = {
    "older switch": lambda: torch.set_float32_matmul_precision("high"),
    "newer switch": lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
}


@pytest.mark.parametrize(("switch", "executor"), [("older switch", "uni"), ("newer switch", "uni"), (None, "mp")])
def test_settings(start, checkpoint, switch, executor):
    def state():
        precision = torch.backends.cuda.matmul.fp32_precision
        return precision, torch.get_num_threads(), gc.get_freeze_count(), os.environ.get("OMP_NUM_THREADS")

    gc.unfreeze()  # as in a user's process
    try:
        TF32.get(switch, bool)()
        before = state()
        start(checkpoint, distributed_executor_backend=executor)
        assert state() == before
        if switch == "older switch":
            assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_every_thread_uses_the_stream_that_vllm_chose(start, checkpoint, reference, monkeypatch):
    current, seen, begin = threading.local(), set(), Driver._start

    @contextlib.contextmanager
    def on_stream(device, stream):
        before, current.stream = devices.current_stream(device), stream
        yield
        current.stream = before

    def moving_to_its_own(driver):
        engine, current.stream = begin(driver), "vllm's"
        call = engine.model_executor.collective_rpc

        def noting(*arguments, **options):
            seen.add(devices.current_stream(None))
            return call(*arguments, **options)

        engine.model_executor.collective_rpc = noting
        return engine

    monkeypatch.setattr(devices, "current_stream", lambda device: getattr(current, "stream", "default"))
    monkeypatch.setattr(devices, "on_stream", on_stream)
    monkeypatch.setattr(Driver, "_start", moving_to_its_own)
    engine = start(checkpoint)
    engine.update_weights(reference)
    probe(engine)
    assert (seen, current.stream) == ({"vllm's"}, "default")
