"""A module whose `forward` was replaced, or that has a hook, is taken only if it computes what the engine will."""

import gc
import weakref
from types import MethodType

import pytest
import torch
from accelerate import Accelerator
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.state import AcceleratorState
from torch.nn import functional

from swiftlite import WeightSyncError, check_parity
from tests.support import models, oracle, vision
from tests.support.engines import probe
from tests.support.training import train_step


def scale_forward(module, factor):
    original = module.forward
    module.forward = lambda *args, **kwargs: factor * original(*args, **kwargs)


def with_other_kernels(model):
    """As Liger does: the same functions by other code, which rounds otherwise and works in place."""

    def norm(self, hidden):
        return functional.rms_norm(hidden.float(), self.weight.shape, self.weight.float(), self.variance_epsilon).to(
            hidden
        )

    def mlp(self, hidden):
        gate = functional.silu(self.gate_proj(hidden).float()).mul_(self.up_proj(hidden))
        return self.down_proj(gate.to(hidden))

    def whole(self, *args, skip_logits=False, **kwargs):
        return type(self).forward(self, *args, **kwargs)

    for module in model.modules():
        if forward := {"LlamaRMSNorm": norm, "LlamaMLP": mlp, "LlamaForCausalLM": whole}.get(type(module).__name__):
            module.forward = MethodType(forward, module)
    return model


def halve_logits(model):
    original = model.forward

    def forward(*args, **kwargs):
        output = original(*args, **kwargs)
        output.logits = output.logits / 2
        return output

    model.forward = forward


def under_a_device_hook(model):
    scale_forward(model.model.norm, 0.5)
    add_hook_to_module(model.model.norm, AlignDevicesHook("cpu"))


CHANGES = {
    "replaced forward of .*layers.1.mlp": lambda model: scale_forward(model.model.layers[1].mlp, 1.001),
    "replaced forward of (the model itself|base_model.model)": halve_logits,
    "replaced forward of .*model.norm": under_a_device_hook,
    "replaced forward of .*could not be run": lambda model: setattr(model.model.norm, "forward", lambda hidden: 1 / 0),
}


def halve_in_place(module, inputs, output):
    output /= 2


HOOKS = {
    "forward hook": lambda module: module.register_forward_hook(lambda module, inputs, output: output / 2),
    "forward hook of": lambda module: module.register_forward_hook(halve_in_place),
    "forward pre-hook": lambda module: module.register_forward_pre_hook(lambda module, inputs: inputs[0] + 1),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_forward_that_computes_otherwise_is_refused_on_every_route(load, cause):
    model, engine = models.small(), load(models.small(), share_weights=False)
    CHANGES[cause](model)
    forwards = [vars(module).get("forward") for module in model.modules()]
    for call in (load, lambda model: load(model, share_weights=False), engine.update_weights):
        with pytest.raises(WeightSyncError, match=cause):
            call(model)
    assert [vars(module).get("forward") for module in model.modules()] == forwards
    with pytest.raises(WeightSyncError, match=cause):
        engine.update_weights(models.with_lora(model), adapter="a")
    oracle.assert_matches(models.small(), probe(engine))


def test_sharing_engine_notices_a_forward_that_is_replaced_later(load):
    engine = load(model := models.small())
    probe(engine)
    scale_forward(model.model.norm, 0.5)
    with pytest.raises(WeightSyncError, match="replaced forward"):
        probe(engine)
    del model.model.norm.forward
    oracle.assert_matches(model, probe(engine))


def test_forward_is_compared_again_at_each_update(load):
    model, factor = models.small(), torch.ones(())
    scale_forward(model.model.norm, factor)
    engine = load(model)
    factor /= 2
    with pytest.raises(WeightSyncError, match="replaced forward"):
        engine.update_weights(model)


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_that_computes_the_same_goes_on_natively(load, caplog, share, dtype):
    model = with_other_kernels(models.small(attention_dropout=0.5, num_hidden_layers=8).to(dtype)).train()
    engine = load(model, share_weights=share)
    train_step(model)
    engine.update_weights(model)
    assert (engine.backend_name, engine.shares_weights, model.training, caplog.messages) == ("native", share, True, [])
    assert check_parity(engine, model).weights_match


@pytest.fixture
def prepare():
    AcceleratorState._reset_state(reset_partial_state=True)  # an earlier test's trainer has set another precision
    yield Accelerator(cpu=True, mixed_precision="bf16").prepare_model
    AcceleratorState._reset_state(reset_partial_state=True)


def test_forward_is_compared_under_the_trainers_autocast(load, prepare):
    engine = load(models.small(seed=1), share_weights=False)
    mixed = with_other_kernels(models.small())
    mixed.lm_head.bfloat16()  # so it runs only under autocast
    wrapped = prepare(models.small())
    inner = wrapped.forward
    wrapped.forward = lambda *args, **kwargs: inner(*args, **kwargs)
    for model in (prepare(mixed), wrapped):
        engine.update_weights(model)
    oracle.assert_matches(models.small(), probe(engine))
    halve_logits(model := models.small())
    with pytest.raises(WeightSyncError, match="the model itself"):
        engine.update_weights(prepare(model))


def test_skipped_layer_is_not_hidden_by_the_first_tokens_large_activations(load):
    model = models.small().bfloat16()
    model.model.embed_tokens.weight.data[3] *= 1e5
    model.model.layers[1].forward = lambda hidden, *args, **kwargs: hidden
    with pytest.raises(WeightSyncError, match=r"replaced forward of model.layers.1"):
        load(model)


def test_closed_engine_lets_go_of_a_module_with_other_kernels(load):
    engine = load(model := with_other_kernels(models.small()))
    weight = weakref.ref(model.model.norm.weight)
    engine.close()
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("cause", HOOKS)
def test_hook_that_changes_a_result_is_refused_unless_the_engine_runs_it_too(load, cause):
    HOOKS[cause]((model := models.small()).model.norm)
    with pytest.raises(WeightSyncError, match=cause):
        load(models.small(), share_weights=False).update_weights(model)
    engine = load(model, share_weights=False)
    engine.update_weights(model)
    oracle.assert_matches(model, probe(engine))


@pytest.mark.parametrize("share", [True, False])
def test_engine_drops_a_hook_that_the_trainer_no_longer_has(load, share):
    HOOKS["forward hook"]((hooked := models.small()).model.norm)
    engine, plain = load(hooked, share_weights=share), models.small()
    plain.load_state_dict(hooked.state_dict(), assign=True)
    engine.update_weights(plain)
    oracle.assert_matches(plain, probe(engine))
    assert len(hooked.model.norm._forward_hooks) == 1


def test_engines_hook_does_not_vouch_for_itself_in_another_place(load):
    (model := models.small()).model.norm.register_forward_hook(halve_in_place)
    engine = load(model, share_weights=False)
    model.model.layers[0].mlp.up_proj.register_forward_hook(halve_in_place)
    with pytest.raises(WeightSyncError, match=r"hook of model.layers.0.mlp.up_proj:"):
        engine.update_weights(model)
    with pytest.raises(WeightSyncError, match=r"up_proj.base_layer"):
        load(models.with_lora(model), share_weights=False)


def test_hook_that_only_looks_is_harmless(load):
    (model := models.small(seed=1)).model.norm.register_forward_hook(lambda module, inputs, output: None)
    engine = load(models.small(), share_weights=False)
    engine.update_weights(model)
    oracle.assert_matches(model, probe(engine))


def test_forward_that_text_does_not_reach_is_tried_alone_or_refused(load):
    plain, processor = vision.tiny_vlm("llava")
    model = type(plain)(plain.config)
    layer = model.model.vision_tower.encoder.layers[0]
    scale_forward(layer.mlp, 1.0)
    engine = load(model, tokenizer=processor)
    scale_forward(layer.mlp, 0.5)
    with pytest.raises(WeightSyncError, match=r"layers.0.mlp: remove"):
        engine.update_weights(model)
    del layer.mlp.forward
    scale_forward(model.model.vision_tower.embeddings, 0.5)
    with pytest.raises(WeightSyncError, match="embeddings, which text does not reach"):
        engine.update_weights(model)
