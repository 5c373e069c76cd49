"""A LoRA kept apart runs on the kernels and graphs, whether it was sent by name or the engine shares a PEFT model."""

import gc
import weakref
from collections import Counter

import pytest
import torch
from peft import LoraConfig
from peft.tuners import lora as peft_lora

from infer_engines.backends.native.adapter_slots import SLOTS
from infer_engines.backends.native.cpu import matmuls
from infer_engines.backends.native.cpu.decoder_layer import FusedDecoderLayer
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.models import views
from infer_engines.models.lora_forward import LoraForward
from tests.support import models, oracle
from tests.support.engines import probe

POLICY = "policy"


def tuned(seed=0, model_type="llama", **options):
    return models.with_lora(models.small(model_type), seed, **options)


def worker_of(engine):
    return engine.core.backend.native.worker


@torch.no_grad()
def train(model, seed=0):
    """In place, as an optimiser does."""
    generator = torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter += 0.03 * torch.randn(parameter.shape, generator=generator)


def add_second_adapter(model):
    model.add_adapter("second", LoraConfig(r=6, lora_alpha=6, target_modules="all-linear"))
    model.set_adapter("second")
    train(model.eval())


@pytest.fixture(params=["named", "shared"])
def serve(request, start):
    """Loads an engine for a PEFT model, and gives a function that updates the engine and probes it."""

    def serve(model, **options):
        shared = request.param == "shared"
        base = models.small(model.config.model_type).to(model.dtype)
        engine = start(model if shared else base, share_weights=shared, **options)

        def ask():
            if not shared:
                engine.update_weights(model, adapter=POLICY)
            return probe(engine, None if shared else POLICY)

        return ask

    return serve


@pytest.fixture
def calls(monkeypatch):
    """Counts the layers' LoRAs by who computes them, where a decoder layer does not run whole in C."""
    monkeypatch.setattr(FusedDecoderLayer, "takes", lambda *_: False)
    counts = Counter()

    def count(owner, name, kinds):
        function = getattr(owner, name)

        def counted(*arguments, **options):
            counts.update(kinds(*arguments, **options))
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    def in_linear(self, x, weight, bias, gate=None, gate_bias=None, lora=None, gate_lora=None):
        return ["kernel" if gate is None else "gated kernel" for each in (lora, gate_lora) if each]

    count(Kernels, "linear", in_linear)
    count(Kernels, "add_lora_", lambda *_: ["kernel"])
    count(LoraForward, "__call__", lambda *_: ["torch"])
    return counts


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("all-linear", {"kernel": 10, "gated kernel": 4}),
        (["gate_proj", "lm_head"], {"kernel": 1, "gated kernel": 2}),
        (["up_proj"], {"gated kernel": 2}),
    ],
)
def test_kernels_compute_it(serve, calls, targets, expected):
    ask = serve(model := tuned(target_modules=targets), graphs=False)
    calls.clear()
    oracle.assert_matches(model, ask())
    assert calls == {name: 4 * count for name, count in expected.items()}  # in each of four steps


@pytest.mark.parametrize(("model_type", "matmul"), [("qwen2", "transposed"), ("qwen2", "packed"), ("gpt2", "torch")])
def test_kernel_adds_it_to_any_matmul(serve, calls, monkeypatch, matmul, model_type):
    monkeypatch.setattr("infer_engines.backends.native.cpu.linears._MIN_TUNED_SIZE", 0)
    monkeypatch.setattr(matmuls, "timings_of", lambda names, *_: {n: [1 if n == matmul else 5] * 5 for n in names})
    ask = serve(model := tuned(model_type=model_type, fan_in_fan_out=model_type == "gpt2"))
    calls.clear()
    oracle.assert_matches(model, ask())
    assert calls["kernel"]
    assert not calls["torch"]


def test_without_a_compiler(serve, calls, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    oracle.assert_matches(model := tuned(), serve(model, graphs=False)())
    assert set(calls) == {"torch"}


@pytest.mark.parametrize("options", [{}, {"graphs": False, "kernels": False}])
def test_adapter_computes_in_float32_over_a_bfloat16_base(serve, options):
    """Its two halves all but cancel, and what is left of them is below bfloat16's precision."""
    model = models.with_lora(models.small().bfloat16(), r=8, lora_alpha=48)
    for layer in model.modules():
        if isinstance(layer, peft_lora.Linear):
            down, up = layer.lora_A.default.weight, layer.lora_B.default.weight
            down.data, up.data = (
                down.data[:4].repeat(2, 1),
                torch.cat([1001 * up.data[:, :4], -1000 * up.data[:, :4]], 1),
            )
    responses = serve(model, **options)()
    gap = oracle.gaps(model, responses).mean()
    assert gap < oracle.gaps(model.bfloat16(), responses).mean() / 10


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["lm_head"]}, {"target_modules": ["embed_tokens"]}])
def test_graph_outlives_training(serve, captured, options):
    ask = serve(model := tuned(**options))
    for seed in range(3):
        oracle.assert_matches(model, responses := ask())
        train(model, seed)
        oracle.assert_differs(model, responses)
    assert [graph.replays for graph in captured] == [9]


def first_lora(model):
    return next(layer for layer in model.modules() if isinstance(layer, peft_lora.Linear))


def stack(model):
    add_second_adapter(model)
    model.base_model.set_adapter(["default", "second"])


CHANGES = {
    "scale": lambda model: first_lora(model).set_scale("default", 3),
    "new tensor": lambda model: setattr(first_lora(model).lora_B.default.weight, "data", torch.ones(4, 128).T / 8),
    "other adapter": add_second_adapter,
    "stacked": stack,
}


@pytest.mark.parametrize("change", CHANGES)
def test_graph_is_not_replayed_after(serve, change):
    ask = serve(model := tuned())
    before = ask()
    CHANGES[change](model)
    oracle.assert_differs(model, before)
    oracle.assert_matches(model, ask())


def test_dora_follows_training(serve):
    ask = serve(model := tuned(use_dora=True))
    for seed in range(2):
        oracle.assert_matches(model, ask())
        train(model, seed)


def test_dora_follows_a_shared_base(start, captured):
    """Its norms depend on the base, and only a change of them costs a capture."""
    engine, model = start(base := models.small()), tuned(use_dora=True)
    engine.update_weights(model, adapter=POLICY)
    for _ in range(2):
        oracle.assert_matches(model, probe(engine, POLICY))
    assert len(captured) == 1
    for each in (base, model.get_base_model()):
        each.model.layers[0].mlp.up_proj.weight.data.mul_(2)
    oracle.assert_matches(model, probe(engine, POLICY))


def test_shared_model_may_disable_and_merge_its_adapter(start):
    engine = start(model := tuned())
    with model.disable_adapter():
        oracle.assert_matches(models.small(), probe(engine))
    oracle.assert_matches(model, probe(engine))
    model.merge_adapter()
    oracle.assert_matches(model, probe(engine))


@pytest.mark.parametrize("part", ["", "base_layer", "lora_A.default", "lora_dropout.default"])
def test_hook_inside_a_shared_lora_layer_runs(start, part):
    engine = start(model := tuned())
    before = probe(engine)
    first_lora(model).get_submodule(part).register_forward_hook(lambda layer, inputs, output: 2 * output)
    oracle.assert_differs(model, before)
    oracle.assert_matches(model, probe(engine))


def test_patch_of_pefts_class_runs(start, monkeypatch):
    engine, forward = start(model := tuned()), peft_lora.Linear.forward
    probe(engine)
    monkeypatch.setattr(peft_lora.Linear, "forward", lambda self, x: 0.9 * forward(self, x))
    oracle.assert_matches(model, probe(engine))


def test_read_back_gives_the_tensors_that_are_computed_with(start):
    engine = start(models.small(), share_weights=False, pack_weights=True)
    engine.update_weights(model := tuned(), adapter=POLICY)
    probe(engine, POLICY)
    weights = worker_of(engine).read_back(engine.core.adapters.sent[POLICY])
    [lora] = next(weight.loras for weight in weights if weight.loras)
    up = first_lora(model).lora_B.default.weight
    assert torch.equal(lora.up, up)
    with torch.inference_mode():
        lora.up.mul_(5)
        up.mul_(5)
    engine.flush_cache()
    oracle.assert_matches(model, probe(engine, POLICY))


def test_adapter_follows_new_packed_weights_and_sleep(start):
    engine = start(models.small(), share_weights=False, pack_weights=True)
    engine.update_weights(tuned(), adapter=POLICY)
    probe(engine, POLICY)
    engine.update_weights(models.small(seed=1))
    model = tuned()
    for name, tensor in models.small(seed=1).named_parameters():
        model.get_base_model().get_submodule(name.removesuffix(".weight")).weight.data = tensor
    oracle.assert_matches(model, probe(engine, POLICY))

    copies = worker_of(engine).read_back(engine.core.adapters.sent[POLICY])
    copies = [weakref.ref(lora.up) for weight in copies for lora in weight.loras]
    engine.sleep(1)
    assert [copy() for copy in copies] == [None] * 14
    train(model)
    engine.update_weights(model, adapter=POLICY)
    engine.wake_up()
    oracle.assert_matches(model, probe(engine, POLICY))


@pytest.mark.parametrize("max_num_seqs", [2, 64])
def test_more_adapters_than_slots(start, captured, monkeypatch, max_num_seqs):
    """A slot changes hands only if its adapter has sat out more passes than a step can have."""
    monkeypatch.setattr(views, "_MOST_ADAPTED", SLOTS + 1)
    engine = start(models.small(), share_weights=False, max_num_seqs=max_num_seqs)
    policies = {str(seed): tuned(seed) for seed in range(SLOTS + 2)}
    for name, model in policies.items():
        engine.update_weights(model, adapter=name)
    for name, model in policies.items():
        oracle.assert_matches(model, probe(engine, name))
    assert len(captured) == SLOTS
    assert (sum(graph.replays for graph in captured) > 3 * SLOTS) == (max_num_seqs == 2)
    assert len(worker_of(engine)._views._adapted) <= SLOTS + 1


def test_graph_goes_with_its_adapter(start, captured, tmp_path):
    engine, graphs = start(models.small(), share_weights=False), []
    for rank in (4, 8):
        (model := tuned(r=rank)).save_pretrained(tmp_path)
        oracle.assert_matches(model, probe(engine, "saved", str(tmp_path)))
        graphs.append(weakref.ref(captured.pop()))
    gc.collect()
    assert [graph() is None for graph in graphs] == [True, False]


def test_private_engine_on_a_gpu_captures_only_while_its_caller_waits(as_on_a_gpu, start, captured, tmp_path):
    engine = start(models.small(), share_weights=False, max_num_seqs=2)
    engine.update_weights(model := tuned(), adapter=POLICY)
    assert len(captured) == 2
    train(model)
    engine.update_weights(model, adapter=POLICY)
    oracle.assert_matches(model, probe(engine, POLICY))
    model.save_pretrained(tmp_path)
    oracle.assert_matches(model, probe(engine, "saved", str(tmp_path)))
    assert [graph.replays for graph in captured] == [3, 0]

    engine.sleep()
    engine.wake_up()
    oracle.assert_matches(model, probe(engine, POLICY))
    assert [graph.replays for graph in captured[2:]] == [0, 0, 3, 0]


def test_capture_at_an_update_leaves_the_running_sequences_keys(as_on_a_gpu, start, captured):
    engine = start(models.small(), share_weights=False, max_num_seqs=2)
    for layer in (layers := worker_of(engine).cache.layers):
        layer[:32] = 7
    engine.update_weights(tuned(), adapter=POLICY)
    assert captured
    assert all((layer[:32] == 7).all() for layer in layers)


def test_wrong_kernel_is_caught_at_load(load, monkeypatch, caplog):
    multiply = Kernels._multiply
    monkeypatch.setattr(Kernels, "_multiply", lambda *arguments: multiply(*arguments[:-2], None, None))
    engine = load(models.small(), share_weights=False)
    engine.update_weights(model := tuned(), adapter=POLICY)
    oracle.assert_matches(model, probe(engine, POLICY))
    assert "runs as with kernels=False" in caplog.text
