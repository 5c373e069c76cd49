"""The memory of accelerators, between a trainer and workers in other processes. Faked: `torch.cuda`'s counters."""

from types import SimpleNamespace

import pytest
import torch

from infer_engines.backends.base import ModelRequest
from infer_engines.backends.external import memory
from infer_engines.executors import environment, placement
from infer_engines.executors.worker import Worker
from tests.support import models

GIB = 2**30
ON_A_GPU = SimpleNamespace(device=torch.device("cuda", 0))


@pytest.fixture
def gpus(monkeypatch):
    """Two of 80 GiB, for our `devices` alone."""
    cuda = SimpleNamespace(reserved=[0, 0], free=80 * GIB, events=[])
    cuda.is_available, cuda.device_count = lambda: True, lambda: 2
    cuda.memory_reserved = lambda device: cuda.reserved[getattr(device, "index", device)]
    cuda.memory_allocated = cuda.memory_reserved
    cuda.mem_get_info = lambda device: (cuda.free, 80 * GIB)
    cuda.empty_cache = lambda: cuda.events.append("empty")
    monkeypatch.setattr("infer_engines.devices._runtime", lambda kind: cuda)
    return cuda


def request_for(model, share=None):
    return ModelRequest(model, None, "auto", "cuda", None, None, False, memory_share=share)


def test_trainer_empties_its_cache_before_a_worker_starts_wakes_or_writes(start, gpus, monkeypatch):
    run, allocating = Worker.run, (Worker.load, Worker.begin_write, Worker.wake_up)

    def noted(worker, method, *arguments):
        gpus.events += [method.__name__] * (method in allocating)
        return run(worker, method, *arguments)

    monkeypatch.setattr(Worker, "run", noted)
    gpus.reserved[1] = GIB
    engine = start(1)
    engine.sleep()
    engine.update_weights(models.tiny(seed=1))
    engine.wake_up()
    assert gpus.events == ["empty", "load", "empty", "begin_write", "empty", "wake_up"]


def test_only_a_live_module_in_the_trainers_process_is_taken_to_be_beside_it():
    module = torch.nn.Linear(1, 1)
    requests = [request_for(module), request_for("name"), request_for(module, 1), request_for("name", 0.5)]
    assert [memory.share_of_total(each, beside_trainer=0.3, alone=0.9) for each in requests] == [0.3, None, None, 0.45]


@pytest.mark.parametrize("weights", [0, 14 * GIB])
def test_replicas_that_take_a_share_of_the_free_memory_get_the_same_in_turn(gpus, weights):
    taken = []
    for _ in range(4):
        share = memory.share_of_free(
            request_for("name", 0.25), ON_A_GPU, beside_trainer=0.3, alone=0.8, weight_bytes=weights
        )
        taken.append(weights + share * (gpus.free - weights))
        gpus.free -= taken[-1]
    assert taken == pytest.approx([weights + 0.8 * (20 * GIB - weights)] * 4)


def test_trainers_devices_are_named_as_a_replica_sees_them(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,4")
    assert placement.trainer_devices(request_for("name"), "cuda") == set()
    before_it_moves = placement.trainer_devices(request_for(torch.nn.Linear(1, 1)), "cuda")
    gpus.reserved[1] = GIB
    in_use = placement.trainer_devices(request_for("name"), "cuda")
    for visible, expected in [("6", before_it_moves), ("4", in_use)]:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        assert environment.assigned_devices() == expected


def test_replicas_load_in_turn_only_on_one_device():
    shares = placement.MemoryShares(0.5, set())
    with shares.loading_on({"a"}), shares.loading_on({"b"}):
        assert shares._loading[frozenset({"a"})].locked()
    assert not shares._loading[frozenset({"a"})].locked()
