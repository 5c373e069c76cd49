"""A LoRA kept apart from the base, on graphs that outlive its trainer's steps."""

import copy

import pytest
import torch

from swiftlite import AdapterRequest
from tests.gpu.monitor import DEVICE, counts
from tests.gpu.support import Oracle, cache_bytes, generate, qwen3, sized
from tests.gpu.target import FAST
from tests.support import models, oracle
from tests.support.engines import request, rollout

TOKENS = 16
REQUESTS = [request(100, seed) for seed in range(4)]


def rollouts(load, base, shared, **options):
    """The trainer's model and the engine's responses: at first, after a step, and after a step during sleep."""
    model = models.with_lora(copy.deepcopy(base), r=16, lora_alpha=sized(4, 16))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=sized(5e-3, 2e-2))
    engine = load(model if shared else base, share_weights=shared, max_model_len=256, max_num_seqs=16, **FAST | options)
    for step, sleeps in enumerate((False, False, True)):
        captures = counts["graph_captures"]
        if sleeps:
            engine.sleep()
        input_ids = torch.tensor(models.random_ids(256, seed=100 + step), device=DEVICE).view(4, -1)
        model(input_ids, labels=input_ids, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if not shared:
            engine.update_weights(model, adapter="policy")
        engine.wake_up()
        adapter = None if shared else AdapterRequest("policy")
        responses, replays = generate(engine, REQUESTS, rollout(n=4, max_tokens=TOKENS), adapter_request=adapter)
        assert replays == TOKENS - 1
        assert step != 1 or counts["graph_captures"] == captures, "an update cost a capture"
        yield model, responses


@pytest.mark.parametrize("shared", [True, False])
def test_float32(load, shared):
    for model, responses in rollouts(load, models.small().to(DEVICE), shared, kv_cache_bytes=2**24):
        oracle.assert_matches(copy.deepcopy(model).cpu(), responses)


@pytest.mark.parametrize("shared", [True, False])
def test_float32_adapter_on_a_bfloat16_base(load, shared):
    stale = Oracle(base := qwen3())
    for step, (model, responses) in enumerate(rollouts(load, base, shared, kv_cache_bytes=cache_bytes(base, 4096))):
        current = Oracle(model)
        current.assert_matches(f"logprobs with a LoRA at step {step}, share_weights={shared}", responses, unlike=stale)
        stale = current
