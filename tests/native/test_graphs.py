"""Decoding from static buffers and graphs. All but the recorder and the attention kernel is as on CUDA."""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.torch_version import TorchVersion

from infer_engines import devices
from infer_engines.backends.native.backend import NativeBackend
from infer_engines.backends.native.cpu import recorder
from infer_engines.backends.native.graphs import host_reads
from swiftlite import InferRequest, RequestConfig, UnsupportedError
from tests.support import models, oracle
from tests.support.engines import probe, request, rollout


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "gpt2"])
def test_shrinking_batch_takes_one_graph_a_bucket(start, captured, model_type):
    model = models.small(model_type)
    requests, configs = [request(5 + 9 * n, n) for n in range(10)], [rollout(max_tokens=2 * n + 2) for n in range(10)]
    oracle.assert_matches(model, start(model).infer(requests, configs))
    assert [graph.replays for graph in captured] == [3, 8, 4, 2, 2]  # for 12, 8, 4, 2 and 1 sequences


def test_full_batch_fills_the_context(start, captured):
    model = models.small()
    engine = start(model, max_num_seqs=3, max_model_len=40)
    oracle.assert_matches(model, engine.infer([InferRequest(token_ids=[7])] * 3, rollout(max_tokens=None)))
    assert sum(graph.replays for graph in captured) == 39


def test_graph_outlives_updates_of_a_private_copy(start, captured):
    engine = start(models.small(), share_weights=False)
    for seed in (1, 2):
        engine.update_weights(model := models.small(seed=seed))
        oracle.assert_matches(model, probe(engine))
    assert len(captured) == 1


def test_graph_outlives_a_trainers_steps_and_sleep(start, captured):
    engine = start(model := models.small())
    for level in (1, 2):
        oracle.assert_matches(model, probe(engine))
        engine.sleep(level)
        model.load_state_dict(models.small(seed=level).state_dict())
        engine.update_weights(model)
        engine.wake_up()
    oracle.assert_matches(model, probe(engine))
    assert len(captured) == 1


def test_sleep_frees_private_weights_that_a_graph_read(start, captured):
    engine = start(models.small(), share_weights=False)
    probe(engine)
    graph = weakref.ref(captured.pop())
    engine.sleep(2)
    gc.collect()
    assert graph() is None
    engine.update_weights(model := models.small(seed=1))
    engine.wake_up()
    oracle.assert_matches(model, probe(engine))
    assert len(captured) == 1


CHANGES = {
    "a tensor moves": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)),
    "the scale changes": lambda model: model.model.model.layers[0].mlp.up_proj.set_scale("default", 3),
    "the adapter is off": lambda model: model.base_model.disable_adapter_layers(),
    "a buffer changes": lambda model: model.model.model.rotary_emb.inv_freq.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_graph_is_captured_again_when(start, captured, change):
    engine = start(model := models.with_lora(models.small()))
    before = probe(engine)
    CHANGES[change](model)
    oracle.assert_differs(model, before)
    oracle.assert_matches(model, probe(engine))
    assert len(captured) == 2


def test_graph_follows_the_config(start):
    engine = start(model := models.small("gemma2"))
    probe(engine)
    model.config.final_logit_softcapping = 1.0
    oracle.assert_matches(model, probe(engine))


def test_private_engine_on_a_gpu_captures_only_while_its_caller_waits(as_on_a_gpu, load, captured):
    engine = load(model := models.small(), share_weights=False, graphs=True, max_num_seqs=4)
    for level in (1, 2):
        captured.clear()
        oracle.assert_matches(model, engine.infer([request()], rollout(n=3)))
        engine.sleep(level)
        assert not captured
        engine.wake_up()
        engine.update_weights(model := models.small(seed=level))
        assert len(captured) == 3


def test_adapter_of_a_call_does_not_take_the_bases_graph(start):
    engine, tuned = start(base := models.small(), share_weights=False), models.with_lora(models.small())
    engine.update_weights(tuned, adapter="a")
    for _ in range(2):
        oracle.assert_matches(base, probe(engine))
        oracle.assert_matches(tuned, probe(engine, "a"))


def test_hook_is_not_skipped(start, caplog):
    engine, calls = start(model := models.small()), []
    probe(engine)
    model.lm_head.register_forward_hook(lambda *_: calls.append(1))
    probe(engine)
    assert len(calls) == 4
    assert "without graphs" in caplog.text


def test_model_that_reads_its_tensors_gets_no_graphs(load, captured, caplog):
    model = models.small("qwen3_moe", hidden_act="gelu")  # for which there is no kernel
    model.set_experts_implementation("eager")
    oracle.assert_matches(model, probe(load(model)))
    assert ("graphs=False" in caplog.text, "on the host" in caplog.text, captured) == (True, True, [])
    with pytest.raises(UnsupportedError, match="graphs=True"):
        load(model, graphs=True)


@pytest.mark.parametrize(
    "read",
    [
        lambda x: x.sum().tolist(),
        lambda x: x[x > 0],
        lambda x: bool(x.sum() > 0),
        lambda x: x.repeat_interleave(x.long()),
        lambda x: torch.nn.functional.one_hot(x.long()),
        lambda x: x.index_put_((x > 0,), x),
    ],
)
def test_each_way_to_read_a_tensor_is_seen(read):
    with torch.inference_mode(), host_reads.host_reads_refused(), pytest.raises(host_reads.HostReadError):
        read(torch.ones(3))


@pytest.mark.parametrize(
    ("major", "dtype", "reads"),
    [(9, torch.bfloat16, False), (10, torch.bfloat16, False), (9, torch.float16, True)]
    + [(major, torch.bfloat16, True) for major in (8, 12)],
)
def test_grouped_matmul_is_refused_where_torch_loops_on_the_host(monkeypatch, major, dtype, reads):
    """The GPU is a stand-in, and so is the release of torch."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (major, 0))
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.11.0"))
    tensor = SimpleNamespace(is_cuda=True, dtype=dtype, device="cuda")
    assert host_reads._reads_with("_grouped_mm", (tensor, tensor), {}) is reads


def test_replay_repeats_constants_and_writes_in_place():
    def step():
        total = torch.tensor([1.0, 2.0]).add_(x.unsqueeze(0).clone().squeeze_(0))
        out.copy_(total.sort(descending=True).values * 2)

    with torch.inference_mode():
        x, out = torch.zeros(2), torch.zeros(2)
        replay = recorder.CpuRecorder().capture(step)
        for value in (5, 7):
            x[0] = value
            replay()
            assert out.tolist() == [2 * (1 + value), 4]


def test_graph_that_replays_wrongly_is_not_used(load, captured, monkeypatch, caplog):
    monkeypatch.setattr(recorder._Tape, "replay", lambda self: None)
    oracle.assert_matches(model := models.small(), probe(load(model)))
    assert "graphs=False, which is slower: its logits are not the model's own" in caplog.text


class HostWaits(TorchFunctionMode):
    """What would make a GPU's host wait, besides the operators that a capture refuses."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        index = args[1] if name in ("__getitem__", "__setitem__") else ()
        by_list = any(isinstance(part, list | range) for part in (index if isinstance(index, tuple) else [index]))
        if by_list or name in ("tolist", "numpy", "cpu") or (name == "tensor" and "device" in kwargs):
            self.seen.append(name)
        return function(*args, **kwargs)


def test_a_step_waits_for_a_gpu_once(load, monkeypatch):
    engine, waits, step = load(models.tiny(vocab_size=49200), graphs=False, overlap=True), [], NativeBackend.step

    def watched(self):
        with HostWaits() as watch, host_reads._Operators():
            outputs = step(self)
        waits.append(watch.seen)
        return outputs

    monkeypatch.setattr(devices, "is_cuda", lambda device: True)
    monkeypatch.setattr(NativeBackend, "step", watched)
    configs = [
        rollout(n=3, max_tokens=3, temperature=0.7, top_k=50, top_p=0.9, min_p=0.01, logprobs_mode="sampled"),
        rollout(max_tokens=3, top_p=0.99, repetition_penalty=1.2, frequency_penalty=0.5, top_logprobs=2),
        RequestConfig(max_tokens=3, min_tokens=3, temperature=0, logprobs=True),
    ]
    engine.infer([request(seed=seed) for seed in range(3)], configs)
    assert waits == [[], *[["numpy"]] * 3]
