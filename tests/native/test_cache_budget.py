"""The size of the KV cache for Qwen3-8B on an H100. The tensors are on the meta device, and the memory is a stub."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen3Config

from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import BLOCK_SIZE, LayerShape
from infer_engines.backends.native.startup.memory import size_cache
from infer_engines.backends.native.window import Window
from swiftlite import EngineError, InvalidRequestError
from tests.support.memory import stub_memory

GIB = 2**30
H100 = 78 * GIB  # less the CUDA context
META = torch.device("meta")
SHAPES = [LayerShape(32, 8, 128, 128, torch.bfloat16)] * 36
TOKEN_BYTES = 147456


@cache
def qwen3(tuning):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    with META:
        model = AutoModelForCausalLM.from_config(Qwen3Config(**sizes), dtype=torch.bfloat16)
        if tuning == "lora":
            return get_peft_model(model, LoraConfig(r=16, target_modules="all-linear"))
    return model.requires_grad_(tuning == "full")


@pytest.fixture
def h100(monkeypatch):
    def load(
        tuning, context=40960, *, has_stepped=False, is_asked=False, fixed=None, share=None, shapes=SHAPES, seqs=256
    ):
        """The budget, the tokens of the first cache, and a function that gives the optimiser its state."""
        module, memory = qwen3(tuning), stub_memory(monkeypatch, H100)

        def allocate(size):
            memory.free, memory.allocated = memory.free - size, memory.allocated + size

        def step():
            allocate(2 * sum(p.nbytes for p in module.parameters() if p.requires_grad))

        allocate(sum(p.nbytes for p in module.parameters()))
        if has_stepped:
            step()
        model = SimpleNamespace(device=META, dtype=torch.bfloat16, shared=True, view=lambda: module)
        request = SimpleNamespace(model=module, max_model_len=context if is_asked else None, memory_share=share)
        info = SimpleNamespace(max_model_len=context, vocab_size=module.config.vocab_size)
        budget, blocks = size_cache(request, model, info, shapes, seqs, 1024, fixed)
        return budget, blocks * BLOCK_SIZE, step

    return load


def at_wake_up(budget, weight_bytes=0):
    return budget.blocks_at_wake_up(weight_bytes) * BLOCK_SIZE


@pytest.mark.parametrize(
    ("tuning", "awake", "first_rollout", "later_rollouts"),
    [("full", 40, 360, 160), ("lora", 113, 359, 357), ("frozen", 228, 228, 228)],
)
def test_thousands_of_tokens(h100, tuning, awake, first_rollout, later_rollouts):
    budget, tokens, step = h100(tuning)
    found = [tokens, at_wake_up(budget)]
    step()
    found.append(at_wake_up(budget))
    assert [tokens // 1000 for tokens in found] == [awake, first_rollout, later_rollouts]
    assert budget.max_model_len == 40960
    assert devices.free_bytes(META) - found[-1] * TOKEN_BYTES > 8 * GIB


@pytest.mark.parametrize("is_asked", [False, True])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_context_that_only_a_wake_up_has_room_for_is_kept(h100, has_stepped, is_asked):
    budget, tokens, step = h100("full", 131072, has_stepped=has_stepped, is_asked=is_asked)
    assert tokens * TOKEN_BYTES <= devices.free_bytes(META) // 4
    if not has_stepped:
        step()
    assert tokens < budget.max_model_len == 131072 <= at_wake_up(budget)


def test_context_that_the_optimiser_will_leave_no_room_for_is_cut_at_load(h100, caplog):
    budget, tokens, step = h100("full", 262144)
    step()
    assert "context is cut" in caplog.text
    assert budget.max_model_len == tokens <= at_wake_up(budget)
    with pytest.raises(InvalidRequestError, match="max_model_len=262144 does not fit"):
        h100("full", 262144, is_asked=True)


def test_weights_that_have_yet_to_come_back_are_left_room(h100):
    budget, _, _ = h100("lora")
    assert (at_wake_up(budget) - at_wake_up(budget, 10 * GIB)) * TOKEN_BYTES == pytest.approx(9 * GIB, rel=1e-3)
    with pytest.raises(EngineError, match="stays asleep"):
        at_wake_up(budget, 60 * GIB)


def test_explicit_size_is_kept(h100):
    budget, tokens, _ = h100("full", fixed=50000 * TOKEN_BYTES)
    assert tokens == at_wake_up(budget) == 50000
    assert not budget.fills_device


@pytest.mark.parametrize(
    ("windowed", "window", "context", "full", "in_windows"),
    [(30, 1024, 131072, 513, 171), (18, 128, 131072, 381, 74), (36, 4096, 32768, 1820, 228)],
    ids=["as Gemma 3", "as gpt-oss", "as Mistral"],
)
def test_thousands_of_tokens_with_windows(h100, windowed, window, context, full, in_windows):
    shapes = [replace(SHAPES[0], window=Window(sliding=window))] * windowed + SHAPES[windowed:]
    budget, tokens, _ = h100("frozen", context, shapes=shapes)
    window_tokens = budget.windows.blocks_for(tokens // BLOCK_SIZE) * BLOCK_SIZE
    assert (tokens // 1000, window_tokens // 1000) == (full, in_windows)
    used = (tokens * (36 - windowed) + window_tokens * windowed) * TOKEN_BYTES // 36
    assert 0.499 < used / devices.free_bytes(META) <= 0.5


def test_blocks_that_torch_has_cached_are_free(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 76 * GIB)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 46 * GIB)
    assert devices.free_bytes(torch.device("cuda", 0)) == 32 * GIB


def test_replica_stays_within_its_share_of_the_device(h100, monkeypatch):
    monkeypatch.setattr(torch, "meta", SimpleNamespace(mem_get_info=lambda device: (None, H100)), raising=False)
    budget, tokens, _ = h100("frozen", share=0.5)
    room = H100 // 2 - devices.allocated_bytes(META)
    assert 0.49 * room < tokens * TOKEN_BYTES <= 0.5 * room
    assert at_wake_up(budget) == tokens


def test_room_is_left_for_attentions_partial_results(h100, monkeypatch):
    """Once for eager steps, and once in the graphs' pool. With fewer sequences, an update needs more than a step."""
    without = h100("full", seqs=1024)[0].working_bytes
    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    budget = h100("full", seqs=1024)[0]
    assert budget.working_bytes - without == 2 * 4096 * 32 * 130 * 4
