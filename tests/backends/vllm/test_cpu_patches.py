"""Each patch to vLLM on a CPU, off and on."""

import contextlib

import torch

import patches
from tests.support import models, oracle
from tests.support.engines import probe


@contextlib.contextmanager
def without(name):
    patches.revert(name)
    try:
        yield
    finally:
        patches.apply(name)


def test_reloaded_experts(start):
    model = models.small("qwen3_moe", moe_intermediate_size=32)
    engine = start(model)
    oracle.assert_matches(model, probe(engine))
    with without("vllm-cpu-expert-layout"):
        engine.update_weights(model)
    oracle.assert_differs(model, probe(engine))


def test_compiled_code_is_cached_for_one_instruction_set(start, checkpoint, monkeypatch):
    """Only the CPU's name for its instructions is faked."""
    from torch._inductor.codecache import compiled_fx_graph_hash

    def key_on(capability):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
        return compiled_fx_graph_hash(torch.fx.symbolic_trace(torch.nn.ReLU()), [torch.ones(64)], {}, [])[0]

    start(checkpoint)
    assert key_on("AVX2") == key_on("AVX2") != key_on("AVX512")
