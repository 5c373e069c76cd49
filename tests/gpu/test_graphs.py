"""Replayed steps against eager ones, in float32, where they must agree closely."""

import pytest
import torch

from infer_engines.backends.native.cuda.recorder import CudaRecorder
from infer_engines.backends.native.graphs.host_reads import HostReadError
from tests.gpu.monitor import DEVICE
from tests.gpu.support import ONE_STEP, generate, sized
from tests.gpu.target import FAST
from tests.support import models, oracle
from tests.support.engines import request, rollout

# Each falls in another bucket, and most need padding. The last ones come back to graphs that share a pool with others.
BATCH_SIZES = [1, 2, 3, 5, 9, 13, 17, 25, 33, 49, 65, 97, 129, 256, 193, 8, 1]
TOKENS = 5


@pytest.mark.parametrize("captured", ["at load", "at first use"])
def test_each_batch_size_gives_the_eager_logprobs(load, captured):
    model = models.small().to(DEVICE)
    options = FAST | {"max_batch_tokens": ONE_STEP, "max_model_len": 64, "share_weights": captured == "at first use"}
    graphed, eager = load(model, **options), load(model, **options | {"graphs": False})
    for size in BATCH_SIZES:
        # Other prompts each time, so that what an earlier step left in the graphs' buffers is wrong.
        requests = [request(10 + row % 11, seed=1000 * size + row) for row in range(size)]
        responses, replays = generate(graphed, requests, rollout(max_tokens=TOKENS))
        expected, eager_replays = generate(eager, requests, rollout(max_tokens=TOKENS))
        assert (replays, eager_replays) == (TOKENS - 1, 0), f"in a batch of {size}"

        pairs = [(ours.choices[0], theirs.choices[0]) for ours, theirs in zip(responses, expected, strict=True)]
        alike = [(ours, theirs) for ours, theirs in pairs if ours.token_ids == theirs.token_ids]
        assert len(alike) >= size - 1, f"in a batch of {size}"  # padding changes the rounding, which may break a tie
        for ours, theirs in alike:
            assert ours.token_logprobs == pytest.approx(theirs.token_logprobs, abs=oracle.TOLERANCE)
        oracle.assert_matches(models.small(), [responses[0], responses[-1]])


@pytest.mark.parametrize("captured", ["at load", "at first use"])
def test_steps_with_prefill_are_replayed(load, captured):
    model, most = models.small().to(DEVICE), sized(2048, 256)
    options = {"max_num_seqs": 8, "max_batch_tokens": most, "share_weights": captured == "at first use"}
    engine = load(model, **FAST | options)
    lengths = [2, 33, 65, 129, 200, most // 2 + 1, most - 40, most + 100] * 2
    configs = [rollout(n=2, max_tokens=2 + row % 7) for row in range(len(lengths))]
    responses = engine.infer([request(length, seed) for seed, length in enumerate(lengths)], configs, use_tqdm=False)
    oracle.assert_matches(models.small(), responses)
    assert engine.stats().graph_replays == engine.stats().forward_passes


@pytest.mark.skipif(DEVICE == "cpu", reason="only a GPU has waits")
def test_dry_pass_sees_each_wait_of_its_own_thread(threads):
    values = torch.ones(4, device=DEVICE)
    for wait in (values.cpu, lambda: torch.tensor([1], device=DEVICE), lambda: values[[0, 2]]):
        with CudaRecorder.waits_refused():
            threads.submit(wait).result()
        with pytest.raises(HostReadError), CudaRecorder.waits_refused():
            wait()


def test_graphs_outlive_those_of_another_engine(load):
    """torch hands out 32 streams in turn, and destroying a graph may free the cuBLAS workspaces of its stream."""
    model = models.small()
    held, other = (load(model, share_weights=False, max_num_seqs=2, **FAST) for _ in range(2))
    for _ in range(sized(40, 2)):
        other.sleep()
        other.wake_up()
        for engine in (held, other):
            responses, replays = generate(engine, [request()], rollout(n=2, max_tokens=TOKENS))
            assert replays == TOKENS - 1
            oracle.assert_matches(model, responses)
