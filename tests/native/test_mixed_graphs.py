"""Graphs for steps with prefill, and what a failed capture costs. The recorder is a CPU's, with a GPU's limits."""

from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from infer_engines.backends.native import loading, scheduler
from infer_engines.backends.native.cpu.recorder import CpuRecorder
from infer_engines.backends.native.cuda.recorder import CudaRecorder
from infer_engines.backends.native.graphs import runner
from infer_engines.backends.native.graphs.buckets import Buckets
from infer_engines.backends.native.worker import ModelWorker
from swiftlite import AdapterRequest, EngineError, UnsupportedError
from tests.support import models, oracle
from tests.support.engines import assert_idle, probe, request, rollout


@pytest.fixture(autouse=True)
def mixed_steps(monkeypatch):
    monkeypatch.setattr(CpuRecorder, "largest_mixed_step", CudaRecorder.largest_mixed_step)


@pytest.fixture
def executed(monkeypatch):
    """Each pass's spans, and whether it was replayed."""
    passes, execute = [], ModelWorker.execute

    def watched(self, adapter, spans, step):
        before, logits = self.graph_replays, execute(self, adapter, spans, step)
        passes.append((spans, self.graph_replays > before))
        return logits

    monkeypatch.setattr(ModelWorker, "execute", watched)
    return passes


@pytest.fixture
def failing(monkeypatch, captured):
    """The list says of each capture to come whether it runs out of memory, after its pass."""
    plan, capture = [], CpuRecorder.capture

    def flaky(self, step):
        if plan and plan.pop(0):
            step()
            raise torch.OutOfMemoryError("no memory for a graph")
        return capture(self, step)

    monkeypatch.setattr(CpuRecorder, "capture", flaky)
    return plan


def eager_passes(engine):
    return (stats := engine.stats()).forward_passes - stats.graph_replays


@pytest.mark.parametrize(
    ("model_type", "settings", "overlap"),
    [("qwen3", {}, True), ("gemma2", {"sliding_window": 20}, True), ("gpt2", {}, False), ("qwen3_moe", {}, False)],
)
def test_queue_of_groups_and_chunked_prompts_is_replayed(start, model_type, settings, overlap):
    model = models.small(model_type, **settings)
    engine = start(model, max_num_seqs=6, max_batch_tokens=70, max_model_len=128, overlap=overlap)
    for layer in engine.core.backend.native.worker.cache.layers:
        layer.fill_(torch.nan)
    lengths = [100, 3, 17, 1, 64, 33, 2, 90, 16]
    configs = [rollout(n=1 + n % 3, max_tokens=3 + 5 * n % 17) for n in range(len(lengths))]
    oracle.assert_matches(model, engine.infer([request(n, seed=n) for n in lengths], configs))
    assert (engine.stats().graph_replays > 20, eager_passes(engine)) == (True, 0)


@pytest.mark.parametrize("adapter", [None, "policy"])
def test_few_steps_are_eager_while_requests_queue(start, executed, adapter):
    """128 prompts x 8, whose answers have a median of 250 tokens. It ends with the queue."""
    model = models.small(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    engine = start(model, share_weights=False, max_batch_tokens=8192)
    if adapter:
        engine.update_weights(models.with_lora(model), adapter=adapter)
    backend, random = engine.core.backend.native, np.random.default_rng(0)
    queue, ends = backend.scheduler, {}
    job = scheduler.Job((), adapter=adapter and engine.core.adapters.sent[adapter])
    for length in random.integers(50, 400, 128):
        prompt = tuple(random.integers(3, 100, length).tolist())
        for answer in random.lognormal(np.log(250), 0.8, 8).clip(1, 2000):
            queue.add(sequence := scheduler.Sequence([*prompt], len(prompt) - 1, job, prompt=prompt))
            ends[sequence] = length + int(answer)
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.setattr(CpuRecorder, "capture", lambda self, step: lambda: None)  # nothing reads these logits
        while queue.waiting:
            step = queue.schedule()
            backend.worker.execute(job.adapter, step.spans, step)
            for sequence in [*queue.running]:
                if sequence.computed == len(sequence.token_ids):
                    sequence.token_ids.append(5)
                    if len(sequence.token_ids) >= ends[sequence]:
                        queue.remove(sequence)
    with_prefill = sum(any(span.end - span.start > 1 for span in spans) for spans, _ in executed)
    eager = sum(not is_replayed for _, is_replayed in executed)
    print(f"Of {len(executed)} steps, {with_prefill} have prefill and {eager} are eager.")
    assert with_prefill > 0.4 * len(executed)
    assert eager < 0.05 * len(executed)


def test_adapters_prefill_is_replayed(start):
    engine = start(base := models.small(), share_weights=False)
    engine.update_weights(tuned := models.with_lora(models.small()), adapter="a")
    oracle.assert_matches(base, probe(engine))
    oracle.assert_matches(
        tuned, engine.infer([request(9), request(30)], rollout(), adapter_request=AdapterRequest("a"))
    )
    assert eager_passes(engine) == 0


def test_padding_is_at_most_a_quarter_of_a_large_step():
    sizes = sorted(bucket.tokens for bucket in Buckets(256, 2048, 16).all if bucket.tokens >= 256)
    assert sizes[-1] == 2048
    assert all(larger <= 1.25 * smaller for smaller, larger in pairwise(sizes))


def test_large_budget_scores_few_tokens_a_step(as_on_a_gpu, start, executed):
    engine = start(model := models.small(), graphs=False)
    texts = [models.random_ids(700, seed) for seed in range(3)]
    for text, found in zip(texts, engine.score(texts), strict=True):
        assert [*found][-699:] == pytest.approx(oracle.logprobs(model, text[:1], text[1:]).tolist(), abs=1e-4)
    assert 1024 <= max(sum(span.end - span.logits_from for span in spans) for spans, _ in executed) <= 1024 + 3
    executed.clear()
    engine.infer([request(1500)], rollout(max_tokens=1))
    assert len(executed) == 1


@pytest.mark.parametrize("shares", [True, False])
def test_failed_bucket_fails_alone_and_is_retried_after_an_update(start, failing, caplog, shares):
    engine = start(model := models.small(), graphs=None, share_weights=shares)
    failing[:] = [False, True]  # the prefill's, and that of two sequences
    configs = [rollout(max_tokens=4), rollout(max_tokens=6)]
    oracle.assert_matches(model, engine.infer([request(5), request(6, seed=1)], configs))
    assert (engine.stats().graph_replays, eager_passes(engine)) == (3, 3)
    assert caplog.text.count("no memory for a graph") == 1
    engine.update_weights(model)
    oracle.assert_matches(model, engine.infer([request(5), request(6, seed=1)], configs))
    assert (engine.stats().graph_replays, eager_passes(engine)) == (9, 3)


def test_failed_bucket_raises_if_graphs_are_required(start, failing):
    engine = start(model := models.small(), share_weights=False)
    failing[:] = [False, True]
    for _ in range(2):
        with pytest.raises(EngineError, match=r"graphs=True.*no memory for a graph"):
            probe(engine)
    assert_idle(engine)
    oracle.assert_matches(model, engine.infer([request()], rollout()))
    engine.update_weights(model)
    oracle.assert_matches(model, probe(engine))


def test_load_raises_if_a_graph_that_is_captured_ahead_fails(as_on_a_gpu, load, failing, monkeypatch):
    capture_graphs = ModelWorker.capture_graphs
    monkeypatch.setattr(ModelWorker, "capture_graphs", lambda self: (failing.append(True), capture_graphs(self)))
    options = {"share_weights": False, "max_num_seqs": 2, "max_batch_tokens": 64}
    with pytest.raises(UnsupportedError, match="graphs=True: no memory"):
        load(models.small(), graphs=True, **options)
    engine = load(model := models.small(), **options)
    oracle.assert_matches(model, probe(engine))
    assert eager_passes(engine) == 1
    monkeypatch.setattr(ModelWorker, "capture_graphs", capture_graphs)
    engine.update_weights(model)
    oracle.assert_matches(model, probe(engine))
    assert eager_passes(engine) == 1


def test_wake_up_repeats_no_dry_pass(as_on_a_gpu, start, captured, monkeypatch):
    engine = start(model := models.small(), share_weights=False, max_num_seqs=2, max_batch_tokens=64)
    monkeypatch.setattr(runner, "host_reads_refused", None)
    engine.sleep()
    engine.wake_up()
    assert len(captured) == 4
    oracle.assert_matches(model, probe(engine))
    assert eager_passes(engine) == 0


def test_dry_pass_is_repeated_for_other_code(start, caplog):
    engine = start(model := models.small(), graphs=None)
    probe(engine)

    class Reading(torch.nn.Module):
        def forward(self, x):
            return x * min(x.abs().max().item(), 1e-3)

    model.model.layers[0].mlp.act_fn = Reading()
    replays = engine.stats().graph_replays
    probe(engine)
    assert (engine.stats().graph_replays, caplog.text.count("on the host")) == (replays, 1)


@pytest.mark.parametrize(("kernels", "tokens"), [(True, 8192), (False, 1024)])
def test_only_the_attention_kernel_gets_cudas_token_budget(start, monkeypatch, kernels, tokens):
    """Plain PyTorch keeps a result for each token and each 2,048 of its keys, which the cache leaves no room for."""
    monkeypatch.setattr(loading, "devices", SimpleNamespace(is_cuda=lambda device: True))
    engine = start(models.small(), kernels=kernels, graphs=False)
    assert engine.core.backend.native.worker.budget.max_batch_tokens == tokens
