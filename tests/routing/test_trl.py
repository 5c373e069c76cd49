"""`attach(trainer, replay_routing=True)`. The engine's routers differ from the trainer's, as if by rounding."""

import copy

import pytest
import torch
from peft import LoraConfig

from infer_engines.engine.engine import Engine
from swiftlite import UnsupportedError, attach
from tests.support import models, oracle, trl
from tests.support.routing import change_routers_, own_experts, routers_of, used_by, watched
from tests.support.trl import GAP, logged, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
CHATS = [[{"role": "user", "content": "Count. " * number}] for number in range(1, 9)]


def passes_of(trainer, sampler):
    """For each forward pass to come that computes logprobs, whether it used the experts that `sampler` chooses."""
    found, compute = [], trainer._get_per_token_logps_and_entropies

    def checked(model, input_ids, attention_mask, *arguments, **options):
        with watched(model) as calls:
            result = compute(model, input_ids, attention_mask, *arguments, **options)
        layers = sampler.config.num_hidden_layers
        used = torch.cat([used_by(calls[at : at + layers]) for at in range(0, len(calls), layers)])
        rows = zip(input_ids, attention_mask.bool(), used.unflatten(0, input_ids.shape), strict=True)
        found.append(
            all(torch.equal(ours[mask][:-1], own_experts(sampler, ids[mask][:-1])) for ids, mask, ours in rows)
        )
        return result

    trainer._get_per_token_logps_and_entropies = checked
    return found


@pytest.fixture
def stale_engine(load, monkeypatch):
    """For a model, an engine that never takes its weights and has other routers, and the module that it runs."""

    def start(model, **options):
        change_routers_(sampler := copy.deepcopy(model))
        engine = load(sampler, **options)
        update = Engine.update_weights
        monkeypatch.setattr(Engine, "update_weights", lambda engine, source, **options: update(engine, sampler))
        return engine, sampler

    return start


@pytest.mark.parametrize("lora", [False, True], ids=["full", "LoRA"])
def test_old_and_current_logprobs_are_replayed_and_the_references_are_not(tmp_path, stale_engine, lora):
    model = models.tiny("qwen3_moe", **EXPERTS)
    model.config.name_or_path = models.save(model, tmp_path / "reference")
    engine, sampler = stale_engine(model)
    settings = {"peft_config": LoraConfig(target_modules=["q_proj"])} if lora else {}
    settings |= {"beta": 0.1, "steps_per_generation": 2, "per_device_train_batch_size": 2, "pad_to_multiple_of": 4}
    settings |= {
        "per_device_eval_batch_size": 8,
        "generation_kwargs": {"logit_bias": dict.fromkeys([models.EOS, 70, 80], 30)},
    }
    trainer = make_trainer(tmp_path, model=model, rows={"prompt": CHATS}, **settings)
    passes, before = passes_of(trainer, sampler), dict(vars(trainer))
    with attach(trainer, engine, replay_routing=True):
        trainer.train()
        assert passes == [True, False, True, True]
        assert logged(trainer, "completions/min_length") < logged(trainer, "completions/max_length")
        trainer.evaluate(trainer.eval_dataset.select(range(2)))
        assert passes[4:] == [True, False, True]
    assert all(vars(trainer).get(name) is before.get(name) for name in ("compute_loss", "_generate"))


def test_activation_checkpointing_trains_the_routers_alike(tmp_path, stale_engine):
    model = models.tiny("qwen3_moe", **EXPERTS)
    engine, _ = stale_engine(model)
    routers = []
    for settings in ({}, {"activation_checkpointing": True}):
        trainer = make_trainer(tmp_path, model=copy.deepcopy(model), max_steps=1, optim="sgd", **settings)
        with attach(trainer, engine, replay_routing=True):
            trainer.train()
        routers.append(torch.stack(routers_of(trainer.model)) - torch.stack(routers_of(model)))
    assert routers[0].abs().max() > 1e-5
    torch.testing.assert_close(routers[1], routers[0], atol=1e-7, rtol=0)


def test_every_turn_of_a_tool_loop_is_replayed(tmp_path, stale_engine):
    settings = trl.tool_caller("qwen3_moe", **EXPERTS)
    engine, sampler = stale_engine(settings["model"], tokenizer=settings["processing_class"])
    trainer = make_trainer(tmp_path, tools=[trl.double], logging_steps=1, **settings)
    passes = passes_of(trainer, sampler)
    with attach(trainer, engine, replay_routing=True):
        trainer.train()
    assert max(logged(trainer, "tools/call_frequency")) > 0
    assert passes == [True, True]


def test_engine_of_its_own_gives_the_trainers_logprobs(tmp_path):
    trainer = make_trainer(tmp_path, model=models.tiny("qwen3_moe", **EXPERTS), logging_steps=1)
    with attach(trainer, replay_routing=True):
        trainer.train()
    assert max(logged(trainer, GAP)) < oracle.TOLERANCE


def test_what_cannot_be_replayed_is_refused_before_training(tmp_path, load):
    model = models.tiny("qwen3_moe", **EXPERTS)
    for arguments, words in [
        ([make_trainer(tmp_path)], "LlamaForCausalLM.*no MoE layer"),
        ([make_trainer(tmp_path, "RLOO", model)], "GRPOTrainer, not for RLOOTrainer"),
        ([model], "rollout.replay_routing"),
        ([make_trainer(tmp_path, model=model), load(model, "transformers")], "return_routed_experts"),
    ]:
        with pytest.raises(UnsupportedError, match=words):
            attach(*arguments, replay_routing=True)
