"""Real steps of TRL's `GRPOTrainer`, with parity checked after every sync."""

import copy

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import TrainerCallback, TrainerState
from trl import GRPOConfig, GRPOTrainer

from infer_engines.backends.local import LocalBackend
from swiftlite import InvalidRequestError, UnsupportedError, check_parity
from swiftlite.rollout import trl_rollout
from tests.support import models, oracle
from tests.support.engines import probe

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'", "ignore:.*pin_memory")

CHATS = [[{"role": "user", "content": f"What is {number} + 1?"}] for number in range(8)]
LORA = {"r": 4, "target_modules": "all-linear"}


def varied(completion_ids, **columns):
    return [float(ids[0] % 7) for ids in completion_ids]


@pytest.fixture
def make_trainer(tmp_path):
    def make_trainer(rollout_func, model=None, prompts=CHATS, lora=None, tools=None, **settings):
        defaults = {
            "max_steps": 3,
            "learning_rate": 1e-2,
            "per_device_train_batch_size": 4,
            "num_generations": 2,
            "max_completion_length": 4,
            "bf16": False,
            "use_cpu": True,
            "save_strategy": "no",
            "disable_tqdm": True,
        }
        trainer = GRPOTrainer(
            model=model or models.tiny(),
            processing_class=copy.copy(models.smol_tokenizer()),
            reward_funcs=varied,
            train_dataset=Dataset.from_dict({"prompt": prompts}),
            eval_dataset=Dataset.from_dict({"prompt": prompts}),
            peft_config=lora and LoraConfig(**lora),
            rollout_func=rollout_func,
            args=GRPOConfig(output_dir=str(tmp_path), **defaults | settings),
        )
        trainer.tools = tools or trainer.tools
        return trainer

    return make_trainer


def assert_on_policy(trainer, output, temperature=1.0):
    for prompt, completion, logprobs in zip(*output.values(), strict=True):
        expected = oracle.logprobs(trainer.model, prompt, completion, temperature).tolist()
        assert logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("kind", ["private", "shared", "none"])
def test_every_rollout_comes_from_the_current_policy(load, make_trainer, monkeypatch, caplog, kind, lora):
    model = models.tiny()
    engine = {"private": lambda: load(models.tiny(seed=1), share_weights=False), "shared": lambda: load(model)}.get(
        kind, lambda: None
    )()
    hook, outputs = trl_rollout(engine), []

    def checked(prompts, trainer):
        outputs.append(hook(prompts, trainer))
        assert_on_policy(trainer, outputs[-1])
        if engine:
            parity = check_parity(engine, trainer.model)
            assert (parity.weights_match, engine.weight_version) == (True, trainer.state.global_step)
            assert parity.max_gap < oracle.TOLERANCE
            assert engine.shares_weights == (kind == "shared")
        return outputs[-1]

    trainer = make_trainer(checked, model, lora=lora)
    trainer.train()
    assert len(outputs) == 3
    with pytest.raises(AssertionError):  # so the policy did move
        assert_on_policy(trainer, outputs[0])
    assert [record for record in caplog.records if record.name == "swiftlite"] == []


@pytest.mark.parametrize("share", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_head_that_trl_keeps_in_float32(load, make_trainer, tied, share):
    model = models.tiny(tie_word_embeddings=tied, initializer_range=0.02).bfloat16()
    trainer = make_trainer(None, model, cast_lm_head_to_fp32=True)
    engine = load(trainer.model, share_weights=share)
    assert engine.stats().kv_blocks_total > 0, "the model was handed over to generate"
    parity = check_parity(engine, trainer.model)
    assert parity.weights_match
    assert parity.max_gap < 2**-7  # one rounding of a bf16 number near 1


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_engine_has_the_final_weights_when_training_ends(load, make_trainer, lora):
    engine = load(models.tiny(), share_weights=False)

    class Evaluation(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            self.responses = probe(engine)

    trainer = make_trainer(trl_rollout(engine), lora=lora)
    trainer.add_callback(evaluation := Evaluation())
    trainer.train()
    assert engine.weight_version == 3
    oracle.assert_matches(trainer.model.eval(), evaluation.responses)
    if lora:
        oracle.assert_matches(trainer.model, probe(engine, "policy"))
        oracle.assert_matches(models.tiny(), probe(engine, "base"))


def test_engine_gets_the_best_checkpoint_that_the_trainer_loads_at_the_end(load, make_trainer):
    engine = load(models.tiny(), share_weights=False)
    best = {"load_best_model_at_end": True, "metric_for_best_model": "num_tokens", "greater_is_better": False}
    every_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = make_trainer(trl_rollout(engine), max_steps=2, per_device_eval_batch_size=16, **best, **every_step)
    trainer.train()
    assert trainer.state.best_global_step == 1
    oracle.assert_matches(trainer.model.eval(), probe(engine))


def test_engine_gets_the_weights_of_a_run_that_resumes_at_its_end(load, make_trainer):
    settings = {"max_steps": -1, "num_train_epochs": 1, "prompts": CHATS[:2], "save_strategy": "epoch"}
    (first := make_trainer(trl_rollout(), **settings)).train()
    engine = load(models.tiny(), share_weights=False)
    make_trainer(trl_rollout(engine), **settings).train(resume_from_checkpoint=True)
    oracle.assert_matches(first.model.eval(), responses := probe(engine))
    oracle.assert_differs(models.tiny(), responses)


def test_trained_biases_reach_a_backend_that_takes_only_lora(load, make_trainer, monkeypatch):
    def check_adapter(backend, adapter):  # as vLLM's
        if adapter.replaced:
            raise UnsupportedError("no whole tensors")

    monkeypatch.setattr(LocalBackend, "check_adapter", check_adapter)
    engine = load(models.tiny(attention_bias=True), share_weights=False)
    trainer = make_trainer(trl_rollout(engine), models.tiny(attention_bias=True), lora=LORA | {"bias": "all"})
    trainer.train()
    oracle.assert_matches(trainer.model.eval(), probe(engine))


def test_engine_that_was_told_to_merge_does(load, make_trainer):
    engine, policy = load(models.tiny(), merge_lora=True), models.with_lora(models.tiny())
    hook = trl_rollout(engine)
    trainer = make_trainer(hook, policy)
    assert_on_policy(trainer, hook(CHATS[:1], trainer))
    with pytest.raises(UnsupportedError, match="merged in"):
        probe(engine, "base")


def test_resumed_lora_is_not_applied_twice(load, make_trainer):
    policy = models.with_lora(models.tiny())
    hook = trl_rollout(load(policy, share_weights=False))
    trainer = make_trainer(hook, policy)
    assert_on_policy(trainer, hook(CHATS[:1], trainer))


def test_lora_on_fused_experts_is_merged(load, make_trainer):
    settings = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    policy = models.with_lora(
        models.tiny("qwen3_moe", **settings), target_parameters=["experts.down_proj"], target_modules=[]
    )
    hook = trl_rollout(load(models.tiny("qwen3_moe", **settings), share_weights=False))
    trainer = make_trainer(hook, policy)
    assert_on_policy(trainer, hook(CHATS[:1], trainer))


def test_one_sync_a_step_and_fresh_noise_each_call(load, make_trainer, monkeypatch):
    engine, syncs = load(models.tiny(), share_weights=False), []
    update = engine.update_weights
    monkeypatch.setattr(engine, "update_weights", lambda *given, **named: syncs.append(update(*given, **named)))
    hook = trl_rollout(engine)
    trainer = make_trainer(hook)
    trainer.is_in_train = True

    rows = [tuple(ids) for _ in range(2) for ids in hook(CHATS[:1] * 4, trainer)["completion_ids"]]
    assert (len(set(rows)), len(syncs)) == (8, 1)
    trainer.state.global_step += 1
    hook(CHATS[:1], trainer)
    assert len(syncs) == 2

    other = make_trainer(hook, models.tiny(seed=1))
    other.state.global_step = trainer.state.global_step
    assert_on_policy(other, hook(CHATS[:1], other))


def test_weights_that_change_without_a_step(load, make_trainer):
    hook = trl_rollout(load(models.tiny(), share_weights=False))
    trainer = make_trainer(hook)
    for seed, is_in_train in enumerate([False, False, True, True], 1):
        trainer.model.load_state_dict(models.tiny(seed=seed).state_dict())
        trainer.is_in_train = is_in_train
        if is_in_train:  # a further call of `train`, perhaps from another run's checkpoint
            trainer.state = TrainerState()
        assert_on_policy(trainer, hook(CHATS[:1], trainer))


def test_base_is_sent_again_after_another_update(load, make_trainer):
    engine, policy = load(models.tiny(), share_weights=False), models.with_lora(models.tiny())
    hook = trl_rollout(engine)
    trainer = make_trainer(hook, policy)
    for other in (policy, models.tiny(seed=1), policy):
        assert_on_policy(trainer, hook(CHATS[:1], trainer))
        engine.update_weights(other)


def test_own_engine_follows_a_cast(make_trainer):
    hook = trl_rollout()
    trainer = make_trainer(hook, models.tiny().bfloat16())
    hook(CHATS[:1], trainer)
    trainer.model.float()
    assert_on_policy(trainer, hook(CHATS[:1], trainer))


def test_evaluation_does_not_move_the_noise_of_training(make_trainer):
    def training_rollout(evaluations):
        hook = trl_rollout()
        trainer = make_trainer(hook, models.tiny().eval())
        for _ in range(evaluations):
            hook(CHATS[:1], trainer)
        trainer.model.train()
        return hook(CHATS[:1], trainer)["completion_ids"]

    assert training_rollout(evaluations=0) == training_rollout(evaluations=1)


def test_trainers_settings_beat_the_checkpoints(load, make_trainer, tmp_path):
    model = models.tiny()
    hook = trl_rollout(load(models.save(model, tmp_path / "opinionated", repetition_penalty=5.0, suppress_tokens=[9])))
    trainer = make_trainer(hook, model, temperature=0.6, top_k=2, generation_kwargs={"max_new_tokens": 6})
    output = hook(CHATS[:2], trainer)
    assert_on_policy(trainer, output, temperature=0.6)
    for prompt, completion in zip(output["prompt_ids"], output["completion_ids"], strict=True):
        best = oracle.logits(model, prompt, completion).topk(2).indices
        assert len(completion) == 6
        assert (best == torch.tensor(completion)[:, None]).any(1).all()


@pytest.mark.parametrize("prompts", [CHATS[:2], ["Once upon", "a time there"]], ids=["chat", "text"])
def test_greedy_rollouts_are_those_of_trls_own_generation(make_trainer, prompts):
    settings = {"prompts": prompts, "repetition_penalty": 1.5, "generation_kwargs": {"do_sample": False}}
    ours, theirs = (make_trainer(hook, **settings)._generate(prompts)[:2] for hook in (trl_rollout(), None))
    assert ours == theirs


def test_final_eos_is_kept(make_trainer):
    hook = trl_rollout()
    trainer = make_trainer(hook, models.scripted([*models.encode("\n"), 100, models.EOS]))
    assert hook(CHATS[:1], trainer)["completion_ids"] == [[100, models.EOS]]


def test_what_would_be_ignored_is_refused(make_trainer):
    hook = trl_rollout()
    with pytest.raises(UnsupportedError, match="typical_p"):
        hook(CHATS, make_trainer(hook, generation_kwargs={"typical_p": 0.5}))
    with pytest.raises(UnsupportedError, match="tools"):
        hook(CHATS, make_trainer(hook, tools=[len]))
    with pytest.raises(UnsupportedError, match="image"):
        hook([[{"role": "user", "content": [{"type": "image", "image": None}]}]], make_trainer(hook))
    with pytest.raises(InvalidRequestError, match="InferEngine"):
        trl_rollout(models.SMOL)
