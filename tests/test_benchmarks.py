"""The benchmarks' workloads and limits, which the docs' figures rest on."""

import statistics

import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.support import models
from tests.support.benchmarks import benchmark

limit, workloads = benchmark("limit"), benchmark("workloads")


def test_rollout_has_the_stated_shape():
    workload = workloads.rollout(models.SMOL, workloads.PROBLEMS)
    sizes = [*map(len, workload.prompts)]
    assert (len(sizes), min(sizes), max(sizes), len(workload.common_prefix)) == (8, 279, 354, 238)


def test_long_tail_has_the_stated_shape():
    workload = workloads.long_tail(models.SMOL, workloads.PROBLEMS)
    lengths = workload.lengths
    assert (len({*map(tuple, workload.prompts)}), len(lengths), len({*lengths})) == (4, 32, 32)
    assert (min(lengths), statistics.median(lengths), max(lengths), workload.tokens) == (8, 128.5, 2000, 8644)


def test_step_costs_what_torch_counts():
    model = models.small(tie_word_embeddings=False)
    model.set_attn_implementation("eager")
    with torch.no_grad():
        cache = model(torch.ones(3, 20, dtype=torch.long), use_cache=True).past_key_values
        kv_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        with FlopCounterMode(display=False) as counter:
            model(torch.ones(3, 1, dtype=torch.long), past_key_values=cache)
    step = limit.Model(model.config, "float32").step([21] * 3, sampled=3, cached=60)
    assert abs(step.flops / counter.get_total_flops() - 1) < 0.01  # torch leaves the norms out
    assert step.bytes == kv_bytes + sum(each.nbytes for name, each in model.named_parameters() if "embed" not in name)


def test_what_answers_share_counts_once(monkeypatch):
    model = limit.Model(models.small().config, "float32")
    monkeypatch.setattr(model, "step", lambda contexts, sampled, cached: (sorted(contexts), sampled, cached))
    workload = workloads.Workload([[1, 2, 3], [1, 2, 4, 5]], [3, 2], samples=2)
    assert [*model.steps(workload)] == [([1, 2, 3, 3, 4], 2, 0), ([4, 4, 5, 5], 4, 5), ([5, 5], 2, 3 + 2)]


def test_only_the_roofline_lets_one_step_hide_another():
    machine, steps = limit.Machine(flops=10, bytes=1), [limit.Work(50, 1), limit.Work(10, 3)]
    assert (limit.roofline_seconds(machine, steps), limit.stepwise_seconds(machine, steps)) == (6, 5 + 3)
