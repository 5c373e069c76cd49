"""Measures the rollout of `benchmarks/rollout.py`. The engine has its default options, and so may fall back."""

import time

import pytest

from benchmarks import workloads
from tests.gpu.monitor import DEVICE, counts, measured
from tests.gpu.support import SHAPES, sized
from tests.support.benchmarks import benchmark

GOAL = 2  # times the throughput of `generate_batch`
SMALL_CACHE = {"num_blocks": 32, "max_batch_tokens": 1024}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    workloads.save_random_model(folder := str(tmp_path_factory.mktemp("qwen3")), **SHAPES["0.6B"])
    return folder


@pytest.fixture(scope="module")
def workload(folder):
    whole = workloads.rollout(folder, workloads.PROBLEMS)
    return sized(whole, workloads.Workload(whole.prompts[:2], [4, 8], whole.samples))


def rate_of(name, folder, workload, **options):
    contenders = benchmark("contenders")
    with contenders.running(contenders.CONTENDERS[name](folder, DEVICE, "bfloat16", **options)) as run:
        run(workload)  # compiles kernels and captures graphs
        replays, started = counts["graph_replays"], time.perf_counter()
        assert run(workload) == workload.tokens
        rate = workload.tokens / (time.perf_counter() - started)
    measured(f"a rollout by {name}", tokens_per_s=rate)
    assert (counts["graph_replays"] > replays) == name.startswith("native")
    return rate


def test_against_generate_batch(folder, workload):
    ours = rate_of("native", folder, workload)
    # By default its cache would take most of the memory. This one holds the whole workload.
    theirs = rate_of("generate_batch", folder, workload, **sized({"num_blocks": 256}, SMALL_CACHE))
    measured("native against generate_batch", times_as_fast=ours / theirs, goal_at_least=GOAL)


@pytest.mark.parametrize(
    "name", ["native, LoRA", "native, shared tensors", "native, shared tensors, LoRA", "generate, one padded batch"]
)
def test_rollout(folder, workload, name):
    rate_of(name, folder, workload)
