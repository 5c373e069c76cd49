import contextlib

import pytest

from infer_engines.backends.base import ModelRequest
from infer_engines.engine.core import LocalCore
from infer_engines.engine.engine import Engine
from infer_engines.executors import replica_group, worker
from infer_engines.executors.backend import ExecutorBackend
from infer_engines.executors.backend_spec import spec_for
from tests.executors.threads import ThreadExecutor, load_one_at_a_time


@pytest.fixture
def executor():
    yield (executor := ThreadExecutor())
    for started in executor.started:
        started.close()
        started.thread.join()  # one that is still loading would disturb the next test's models


@pytest.fixture
def start(executor, checkpoint, monkeypatch):
    monkeypatch.setattr(replica_group, "BUCKET_BYTES", 1 << 16)
    monkeypatch.setattr(worker, "STEP_SECONDS", 0)  # one of the backend's steps a message, however fast the machine is
    monkeypatch.setattr(replica_group, "WATCH_SECONDS", 600)  # so that only a test's own calls find a loss
    with contextlib.ExitStack() as engines:

        def start(count=2, model=checkpoint, load=load_one_at_a_time, merge_lora=None, **options):
            wanted = ModelRequest(model, None, "float32", "cpu", None, None, False, merge_lora)
            spec = spec_for(load, wanted, {"kv_cache_bytes": 1 << 26} | options, needs_tensors=True)
            backend = ExecutorBackend(executor, spec, wanted, [f"replica {number}" for number in range(count)])
            executor.may_start.clear()
            return engines.enter_context(Engine(LocalCore(backend)))

        yield start
