"""An engine on a trainer's module: sharing its tensors or copying them, and never changing it."""

import contextlib
import copy

import pytest
import torch
from torch import nn

from swiftlite import EngineError, UnsupportedError, WeightSyncError
from tests.support import models, oracle
from tests.support.engines import ENDLESS, probe, request
from tests.support.training import assert_unchanged, snapshot, train_step


@pytest.mark.parametrize("lora", [False, True])
def test_shared_engine_follows_a_silent_optimiser_step(start, lora):
    model = models.with_lora(models.tiny()) if lora else models.tiny()
    engine = start(model)
    assert engine.shares_weights
    stale = probe(engine)
    train_step(model)
    oracle.assert_differs(model, stale)
    oracle.assert_matches(model, probe(engine))

    report = engine.update_weights(model)
    assert (report.version, report.bytes, engine.shares_weights) == (1, 0, True)


def test_private_copy_changes_only_when_told(start, reference):
    model = models.tiny()
    engine = start(model, share_weights=False)
    assert not engine.shares_weights
    train_step(model)
    oracle.assert_matches(reference, probe(engine))
    engine.update_weights(model)
    oracle.assert_matches(model, probe(engine))


def test_own_state_dict_keeps_the_engine_sharing(start):
    model = models.tiny()
    engine = start(model)
    assert engine.update_weights(model.state_dict()).bytes == 0
    assert engine.shares_weights


def test_other_weights_go_to_a_private_copy(start):
    model, other = models.tiny(), models.tiny(seed=1)
    before, engine = snapshot(model), start(model)
    engine.update_weights(other)
    assert not engine.shares_weights
    oracle.assert_matches(other, probe(engine))
    assert_unchanged(model, before)


def test_shared_engine_finds_replaced_parameters_and_new_adapters(start):
    model = models.tiny()
    engine = start(model)
    probe(engine)
    model.model.norm.weight = nn.Parameter(torch.rand(64))
    oracle.assert_matches(model, probe(engine))
    policy = models.with_lora(model)
    with_adapter = probe(engine)
    oracle.assert_matches(policy, with_adapter)
    with policy.disable_adapter():
        oracle.assert_differs(policy, with_adapter)
        oracle.assert_matches(policy, probe(engine))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda model: model.bfloat16(), "bfloat16"),
        (lambda model: model.resize_token_embeddings(4096, mean_resizing=False), "vocabulary"),
    ],
)
def test_shared_engine_refuses_a_module_that_no_longer_fits(start, change, cause):
    model = models.tiny()
    engine = start(model)
    change(model)
    with pytest.raises(EngineError, match=cause):
        probe(engine)


def test_sharing_needs_the_same_dtype_and_a_live_module(start, reference, checkpoint):
    assert not start(reference, dtype="bfloat16").shares_weights
    with pytest.raises(UnsupportedError, match=r"share_weights=True.*bfloat16"):
        start(reference, dtype="bfloat16", share_weights=True)
    with pytest.raises(UnsupportedError, match="live module"):
        start(checkpoint, share_weights=True)


@pytest.mark.parametrize("share", [True, False])
def test_module_in_training_stays_as_it_was(start, share):
    model = models.tiny(attention_dropout=0.5).train()
    model.activation_checkpointing_enable()

    def state():
        modules = [(sorted(vars(m)), m.training, [*m._forward_hooks], [*m._forward_pre_hooks]) for m in model.modules()]
        parameters = [(id(p), p.requires_grad, p.is_inference(), p.grad) for p in model.parameters()]
        configs = copy.deepcopy((vars(model.config), vars(model.generation_config)))
        return modules, parameters, configs

    before = state()
    with start(model, share_weights=share) as engine:
        responses = probe(engine)
        engine.update_weights(model)
    assert state() == before
    oracle.assert_matches(model.eval(), responses)
    train_step(model.train())


def test_request_that_runs_across_a_step_of_shared_tensors_fails(start):
    model, critic = models.tiny(), models.small()
    engine = start(model)
    stream = engine.stream(request(), ENDLESS)
    next(stream)
    train_step(critic)
    assert engine.stats().running == 1
    train_step(model)
    with pytest.raises(EngineError, match=r"optimiser stepped.*share_weights=False"):
        list(stream)
    oracle.assert_matches(model, probe(engine))


def test_request_that_begins_in_a_step_of_shared_tensors_fails(start):
    engine = start(model := models.tiny())
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(EngineError, match="optimiser is stepping"):
        optimizer.step(lambda: probe(engine))
    optimizer.step()
    oracle.assert_matches(model, probe(engine))


def test_private_copy_generates_while_the_trainer_steps(start):
    engine = start(model := models.tiny(), share_weights=False)
    with contextlib.closing(engine.stream(request(), ENDLESS)) as stream:
        next(stream)
        train_step(model)
        assert engine.stats().running == 1


def test_compiled_module_is_seen_through(start):
    model = models.tiny()
    compiled = torch.compile(model, backend="eager")
    engine = start(compiled)
    assert engine.update_weights(compiled).bytes == 0
    oracle.assert_matches(model, probe(engine))


def test_tied_head_may_be_left_out(load):
    engine, trained = load(models.tiny(tie_word_embeddings=True)), models.tiny(seed=1, tie_word_embeddings=True)
    assert engine.update_weights(trained.named_parameters()).missing == ()
    oracle.assert_matches(trained, probe(engine))


def test_value_that_overflows_the_engines_dtype_is_refused(load, reference):
    with pytest.raises(WeightSyncError, match=r"too large for torch.float16: model.norm.weight"):
        load(reference, dtype="float16").update_weights({"model.norm.weight": torch.full([64], 1e6)}, partial=True)
