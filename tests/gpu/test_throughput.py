"""Measures the rollout of `benchmarks/rollout.py`. The engine has its default options, and so may fall back."""

import importlib
import time

import pytest

from benchmarks import workloads
from tests.gpu.monitor import DEVICE, counts, measured
from tests.gpu.stages import ROOT
from tests.gpu.support import SHAPES, sized


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    workloads.save_random_model(folder := str(tmp_path_factory.mktemp("qwen3")), **SHAPES["0.6B"])
    return folder


@pytest.fixture(scope="module")
def workload(folder):
    whole = workloads.rollout(folder, workloads.PROBLEMS)
    return sized(whole, workloads.Workload(whole.prompts[:2], [4, 8], whole.samples))


@pytest.mark.parametrize(
    "name",
    ["native", "native, LoRA", "native, shared tensors", "native, shared tensors, LoRA", "generate, one padded batch"],
)
def test_rollout(folder, workload, name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")  # they are scripts, which import each other by bare names
    run = importlib.import_module("contenders").CONTENDERS[name](folder, DEVICE, "bfloat16")
    run(workload)  # compiles kernels and captures graphs
    replays, started = counts["graph_replays"], time.perf_counter()
    assert run(workload) == workload.tokens
    measured(f"a rollout by {name}", tokens_per_s=workload.tokens / (time.perf_counter() - started))
    assert (counts["graph_replays"] > replays) == name.startswith("native")
