"""The slabs in which a GPU's weights sleep. Faked: their pages are not locked."""

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from infer_engines import devices
from infer_engines.models import pinned
from tests.support import models, oracle
from tests.support.engines import probe


@pytest.mark.parametrize("most_slabs", [1, 100], ids=["the system locks too little", "all are locked"])
def test_copies_are_equal(monkeypatch, most_slabs):
    slabs = []

    def allocate(size):
        if len(slabs) == most_slabs:
            raise RuntimeError("out of memory")
        slabs.append(torch.empty(size, dtype=torch.uint8))
        return slabs[-1]

    monkeypatch.setattr(pinned, "_allocate", allocate)
    tensors = [
        torch.randn(size).to(dtype) for size in [(3,), (), (70, 9), (0, 2)] for dtype in (torch.half, torch.long)
    ]
    copies = [*map(pinned.PinnedSlabs(tensors).copy, tensors)]
    torch.testing.assert_close(copies, tensors, atol=0, rtol=0)
    homes = {copy.untyped_storage().data_ptr() for copy in copies}
    assert (homes == {slab.data_ptr() for slab in slabs}) == (most_slabs == 100)


def test_slabs_of_an_8b_model_waste_less_than_an_allocation_for_each_tensor(monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    with torch.device("meta"):
        tensors = [*AutoModelForCausalLM.from_config(Qwen3Config(**sizes), dtype=torch.bfloat16).parameters()]
    slabs = []
    monkeypatch.setattr(
        pinned, "_allocate", lambda size: slabs.append(size) or torch.empty(size, dtype=torch.uint8, device="meta")
    )
    for _ in map(pinned.PinnedSlabs(tensors).copy, tensors):
        pass
    weights = sum(tensor.nbytes for tensor in tensors)
    assert sum(slabs) < 1.15 * weights < 1.3 * weights < sum(1 << (each.nbytes - 1).bit_length() for each in tensors)


def test_engine_sleeps_in_slabs_and_gives_them_back_at_its_close(load, monkeypatch):
    engine, calls = load(model := models.small(tie_word_embeddings=True), "transformers", share_weights=False), []
    monkeypatch.setattr(pinned, "_allocate", lambda size: calls.append(size) or torch.empty(size, dtype=torch.uint8))
    monkeypatch.setattr(pinned, "release_unused", calls.clear)
    with monkeypatch.context() as patch:
        patch.setattr(devices, "is_cuda", lambda device: True)
        engine.sleep()
    assert sum(calls) >= sum(parameter.nbytes for parameter in model.parameters())
    engine.wake_up()
    oracle.assert_matches(model, probe(engine))
    engine.close()
    assert not calls
