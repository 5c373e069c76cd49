"""Updates and sleep beside a trainer that takes real steps on the same device."""

import time

import pytest
import torch

from infer_engines import devices
from infer_engines.backends.base import ModelRequest
from infer_engines.backends.native.loading import load as load_native
from infer_engines.backends.native.startup.verdicts import matmul_precision
from infer_engines.engine.core import LocalCore
from infer_engines.engine.engine import Engine
from infer_engines.executors import child_process, replica_group
from swiftlite import check_parity
from tests.gpu.monitor import DEVICE, counts, measured
from tests.gpu.support import Oracle, cache_bytes, generate, qwen3, sized
from tests.gpu.target import FAST
from tests.support import models
from tests.support.engines import PATIENCE, request, rollout, wait_until
from tests.support.memory import stub_memory
from tests.support.models import random_ids
from tests.support.tf32 import tf32

TOKENS = 32
REQUESTS = [request(100, seed) for seed in range(4)]  # the same in each round, so that a stale prefix would show
CONFIG = rollout(n=4, max_tokens=TOKENS)


class Trainer:
    def __init__(self):
        self.model = qwen3().train()
        self.cache_bytes = cache_bytes(self.model, 4096)
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=sized(2e-4, 1e-3), fused=True)
        self._steps = 0

    def step(self):
        self._steps += 1
        input_ids = torch.tensor(random_ids(512, seed=100 + self._steps), device=DEVICE).view(4, -1)
        self.model(input_ids, labels=input_ids, use_cache=False).loss.backward()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def start_engine(self, load, **options):
        return load(self.model, max_model_len=256, max_num_seqs=16, kv_cache_bytes=self.cache_bytes, **FAST | options)


@pytest.mark.parametrize("shared", [True, False])
def test_engine_sleeps_while_the_trainer_steps(load, shared):
    trainer = Trainer()
    engine, oracle = trainer.start_engine(load, share_weights=shared), Oracle(trainer.model)
    engine.infer(REQUESTS, CONFIG)
    freed = []
    for level in (1, 2):
        awake = torch.cuda.memory_allocated()
        engine.sleep(level)
        freed.append(awake - torch.cuda.memory_allocated())
        trainer.step()
        update_seconds = engine.update_weights(trainer.model).seconds
        started = time.perf_counter()
        engine.wake_up()
        what = f"sleep level {level} with share_weights={shared}"
        measured(what, freed_gb=freed[-1] / 1e9, update_s=update_seconds, wake_up_s=time.perf_counter() - started)

        responses, replays = generate(engine, REQUESTS, CONFIG)
        assert (replays, engine.shares_weights) == (TOKENS - 1, shared)
        stale, oracle = oracle, Oracle(trainer.model)
        oracle.assert_matches(f"logprobs after {what}", responses, unlike=stale)

    weight_bytes = 0 if shared else sum(parameter.nbytes for parameter in trainer.model.parameters())
    assert DEVICE == "cpu" or min(freed) >= 0.95 * (trainer.cache_bytes + weight_bytes)


def test_engine_generates_while_the_trainer_steps(load, threads):
    """As in asynchronous RL: a rollout keeps the weights that it began with, and the update waits for it."""
    trainer = Trainer()
    engine, oracle = trainer.start_engine(load, share_weights=False), Oracle(trainer.model)
    for version in range(2):
        replays = counts["graph_replays"]
        call = threads.submit(engine.infer, REQUESTS, rollout(n=4, max_tokens=4 * TOKENS))
        wait_until(lambda: counts["graph_replays"] > replays or call.done())  # noqa: B023
        trainer.step()
        engine.update_weights(trainer.model)
        responses, newer = call.result(PATIENCE), Oracle(trainer.model)
        assert counts["graph_replays"] - replays >= 4 * TOKENS - 1
        assert responses[0].choices[0].weight_versions == [version] * 4 * TOKENS
        oracle.assert_matches(f"logprobs of version {version} during a step", responses, unlike=newer)
        oracle = newer


def test_engine_in_another_process_gets_its_weights_by_cuda_ipc(checkpoint, monkeypatch):
    """The buckets are small, so that each slot is used many times, and the larger tensors are cut."""
    monkeypatch.setattr(replica_group, "BUCKET_BYTES", 1 << 16)
    wanted = ModelRequest(checkpoint, None, "float32", DEVICE, None, None, False)
    options = {"kv_cache_bytes": 1 << 26, "kernels": False, "graphs": False}
    with Engine(LocalCore(backend := child_process.in_child("native", load_native, wanted, options))) as engine:
        for seed in (1, 2):
            trained = models.tiny(seed=seed).to(DEVICE)
            measured("an update of another process", update_s=engine.update_weights(trained).seconds)
            assert backend._group.sender.used == [sized("cuda_ipc", "shared_memory")]
            assert check_parity(engine, trained).weights_match


def test_cache_is_sized_at_each_wake_up(load, monkeypatch):
    """Stages share the GPU, so this one counts as free only what is left of a quota, by torch's own figures."""
    trainer, device = Trainer(), torch.device(DEVICE)
    if DEVICE == "cpu":
        memory = stub_memory(monkeypatch, 2**23)
    else:
        quota = torch.cuda.memory_allocated() + 16 * 2**30
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (quota - torch.cuda.memory_reserved(), quota))
    engine, oracle = load(trainer.model, max_model_len=2048, max_num_seqs=64, **FAST), Oracle(trainer.model)
    sizes = [engine.stats().kv_blocks_total]
    for _ in range(2):
        engine.sleep()
        free = devices.free_bytes(device)
        engine.wake_up()
        sizes.append(engine.stats().kv_blocks_total)
        taken = cache_bytes(trainer.model, 16 * sizes[-1])
        measured("KV cache at a wake-up", tokens=16 * sizes[-1], cache_gb=taken / 1e9, free_gb=free / 1e9)
        assert 0.49 * free < taken < 0.9 * free

        responses, replays = generate(engine, REQUESTS, CONFIG)
        assert (replays, engine.max_model_len) == (TOKENS - 1, 2048)
        engine.sleep()
        oracle.assert_matches(f"logprobs in a cache of {sizes[-1]} blocks", responses)
        trainer.step()  # which leaves the optimiser's state, and blocks that torch has reserved and does not use
        oracle = Oracle(trainer.model)
        if DEVICE == "cpu":
            memory.free -= 2**21
    assert sizes[0] < sizes[2] < sizes[1]

    engine.wake_up()
    trainer.step()  # with the engine awake, which must make room
    assert engine.stats().kv_blocks_total <= sizes[0]
    Oracle(trainer.model).assert_matches("logprobs after the cache has shrunk", engine.infer(REQUESTS, CONFIG))


def test_engine_keeps_its_kernels_and_graphs_under_tf32(load):
    model = qwen3().float()
    options = {"max_model_len": 256, "max_num_seqs": 16, "kv_cache_bytes": cache_bytes(model, 4096)}
    with tf32(DEVICE):
        assert matmul_precision(torch.device(DEVICE), torch.float32) == "tf32", "this device does not use TF32"
        engine = load(model, **FAST | options)
        responses, replays = generate(engine, REQUESTS, CONFIG)
    assert (engine.backend_name, replays) == ("native", TOKENS - 1)
    engine.close()
    Oracle(model.bfloat16()).assert_matches("logprobs under TF32, against bfloat16's error", responses)
