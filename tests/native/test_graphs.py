"""The CUDA path's static buffers, graphs and host reads, on a CPU. The C kernel stands in for Triton's."""

import gc
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode

from infer_engines import devices
from infer_engines.backends.native import memory
from infer_engines.backends.native.backend import NativeBackend
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cuda import graphs
from swiftlite import InferRequest, RequestConfig, UnsupportedError
from tests.support import fake_cuda, models, oracle
from tests.support.engines import probe, request, rollout


@pytest.fixture
def tapes(monkeypatch):
    return fake_cuda.install(monkeypatch, Kernels(torch.float32).attend)


@pytest.fixture
def start(load, tapes):
    def start(model, **options):
        engine = load(model, cuda_graphs=True, **options)
        tapes.clear()  # of the trial
        return engine

    return start


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "gpt2"])
def test_shrinking_batch_takes_one_graph_a_bucket(start, tapes, model_type):
    model = models.small(model_type)
    requests, configs = [request(5 + 9 * n, n) for n in range(10)], [rollout(max_tokens=2 * n + 2) for n in range(10)]
    oracle.assert_matches(model, start(model).infer(requests, configs))
    assert [tape.replays for tape in tapes] == [3, 8, 4, 2, 2]  # for 12, 8, 4, 2 and 1 sequences


def test_full_batch_fills_the_context(start, tapes):
    model = models.small()
    engine = start(model, max_num_seqs=3, max_model_len=40)
    oracle.assert_matches(model, engine.infer([InferRequest(token_ids=[7])] * 3, rollout(max_tokens=None)))
    assert sum(tape.replays for tape in tapes) == 39


def test_graph_outlives_updates_of_a_private_copy(start, tapes):
    engine = start(models.small(), share_weights=False)
    for seed in (1, 2):
        engine.update_weights(model := models.small(seed=seed))
        oracle.assert_matches(model, probe(engine))
    assert len(tapes) == 1


def test_graph_outlives_a_trainers_steps_and_sleep(start, tapes):
    engine = start(model := models.small())
    for level in (1, 2):
        oracle.assert_matches(model, probe(engine))
        engine.sleep(level)
        model.load_state_dict(models.small(seed=level).state_dict())
        engine.update_weights(model)
        engine.wake_up()
    oracle.assert_matches(model, probe(engine))
    assert len(tapes) == 1


def test_sleep_frees_private_weights_that_a_graph_read(start, tapes):
    engine = start(models.small(), share_weights=False)
    probe(engine)
    tape = weakref.ref(tapes.pop())
    engine.sleep(2)
    gc.collect()
    assert tape() is None
    engine.update_weights(model := models.small(seed=1))
    engine.wake_up()
    oracle.assert_matches(model, probe(engine))
    assert len(tapes) == 1


CHANGES = {
    "a tensor moves": lambda model: setattr(model.lm_head.weight, "data", model.lm_head.weight.flip(0)),
    "the scale changes": lambda model: model.model.model.layers[0].mlp.up_proj.set_scale("default", 3),
    "the adapter is off": lambda model: model.base_model.disable_adapter_layers(),
    "a buffer changes": lambda model: model.model.model.rotary_emb.inv_freq.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_graph_is_captured_again_when(start, tapes, change):
    engine = start(model := models.with_lora(models.small()))
    before = probe(engine)
    CHANGES[change](model)
    oracle.assert_differs(model, before)
    oracle.assert_matches(model, probe(engine))
    assert len(tapes) == 2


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
    assert "without CUDA graphs" in caplog.text


def test_model_that_reads_its_tensors_gets_no_graphs(load, tapes, caplog):
    model = models.small("qwen3_moe")
    model.set_experts_implementation("eager")
    oracle.assert_matches(model, probe(load(model)))
    assert ("cuda_graphs=False" in caplog.text, "on the host" in caplog.text, tapes) == (True, True, [])
    with pytest.raises(UnsupportedError, match="cuda_graphs=True"):
        load(model, cuda_graphs=True)


def test_graph_that_replays_wrongly_is_not_used(load, tapes, monkeypatch, caplog):
    monkeypatch.setattr(fake_cuda.Tape, "replay", lambda self: None)
    oracle.assert_matches(model := models.small(), probe(load(model)))
    assert "cuda_graphs=False, which is slower: its logits are not the model's own" in caplog.text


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


def test_a_step_waits_for_the_device_once(load, tapes, monkeypatch):
    engine, waits, step = load(models.tiny(vocab_size=49200), cuda_graphs=False), [], NativeBackend.step

    def watched(self):
        with HostWaits() as watch, graphs._HostReadsRefused():
            outputs = step(self)
        waits.append(watch.seen)
        return outputs

    monkeypatch.setattr(NativeBackend, "step", watched)
    configs = [
        rollout(n=3, max_tokens=3, temperature=0.7, top_k=50, top_p=0.9, min_p=0.01, logprobs_mode="sampled"),
        rollout(max_tokens=3, top_p=0.99, repetition_penalty=1.2, frequency_penalty=0.5, top_logprobs=2),
        RequestConfig(max_tokens=3, min_tokens=3, temperature=0, logprobs=True),
    ]
    engine.infer([request(seed=seed) for seed in range(3)], configs)
    assert waits == [["tolist"]] * 3


@pytest.mark.parametrize(("training", "budget"), [(0, 40), (60, 5), (79, 2), (500, 2)])
def test_cache_leaves_room_for_a_trainer(monkeypatch, training, budget):
    monkeypatch.setattr(devices, "free_bytes", lambda device: 80)
    assert memory.default_budget(torch.device("cuda"), context_bytes=2, training_bytes=training) == budget


def test_only_what_is_trained_needs_room():
    model = models.with_lora(models.small())
    assert memory.bytes_to_train(model, torch.device("cpu")) == 12 * model.get_nb_trainable_parameters()[0]
