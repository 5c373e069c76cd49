"""Real steps of the trainers that generate by calling their model."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments

import swiftlite
from infer_engines.engine.engine import Engine
from tests.integrations.generate.support import OPTIONS, assert_greedy_matches, batch, tiny_t5, warnings_in
from tests.support import models, oracle

pytestmark = pytest.mark.filterwarnings("ignore:.*trl.experimental", "ignore:.*pin_memory")

QUESTIONS = [[{"role": "user", "content": "What is " + "1 + " * count + "1?"}] for count in range(1, 5)]
SETTINGS = {
    "max_steps": 2,
    "learning_rate": 1e-2,
    "per_device_train_batch_size": 2,
    "bf16": False,
    "use_cpu": True,
    "save_strategy": "no",
    "disable_tqdm": True,
}


def gkd(folder, lora=None, **settings):
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    chats = [[*question, {"role": "assistant", "content": "Many."}] for question in QUESTIONS]
    return GKDTrainer(
        model=models.tiny(),
        teacher_model=models.tiny(seed=1),
        args=GKDConfig(str(folder), lmbda=1.0, temperature=0.9, max_new_tokens=4, **SETTINGS | settings),
        train_dataset=Dataset.from_dict({"messages": chats}),
        processing_class=copy.copy(models.smol_tokenizer()),
        peft_config=lora,
    )


def online_dpo(folder, lora=None, **settings):
    from trl.experimental.online_dpo import OnlineDPOConfig, OnlineDPOTrainer

    return OnlineDPOTrainer(
        model=models.tiny(),
        reward_funcs=lambda completion_ids, **columns: [float(ids[0]) for ids in completion_ids],
        args=OnlineDPOConfig(str(folder), temperature=0.9, max_new_tokens=4, **SETTINGS | settings),
        train_dataset=Dataset.from_dict({"prompt": QUESTIONS}),
        processing_class=copy.copy(models.smol_tokenizer()),
        peft_config=lora,
    )


@pytest.mark.parametrize(
    ("with_lora", "share_weights"), [(False, True), (False, False), (True, False)], ids=["shared", "private", "lora"]
)
@pytest.mark.parametrize("make", [gkd, online_dpo])
def test_two_steps_on_the_engines_samples(make, with_lora, share_weights, tmp_path, monkeypatch, caplog):
    trainer = make(tmp_path, LoraConfig(r=4, target_modules="all-linear") if with_lora else None)
    before, infer, steps, trained_on = models.tiny(), Engine.infer, [], set()

    def checked(engine, requests, config, **options):
        steps.append(responses := infer(engine, requests, dataclasses.replace(config, logprobs=True), **options))
        oracle.assert_matches(trainer.model, responses, temperature=0.9)
        if len(steps) == 2:
            assert oracle.gaps(before, responses, temperature=0.9).max() > 100 * oracle.TOLERANCE
        return responses

    def note(model, args, kwargs):
        if torch.is_grad_enabled():
            rows = zip(args[0] if args else kwargs["input_ids"], kwargs["attention_mask"], strict=True)
            trained_on.update(tuple(ids[mask.bool()].tolist()) for ids, mask in rows)

    monkeypatch.setattr(Engine, "infer", checked)
    trainer.model.register_forward_pre_hook(note, with_kwargs=True)
    with swiftlite.attach(trainer, **OPTIONS | {"share_weights": share_weights}):
        trainer.train()
    assert (len(steps), warnings_in(caplog)) == (2, [])
    sampled = {(*each.prompt_token_ids, *each.choices[0].token_ids) for responses in steps for each in responses}
    assert trained_on == sampled
    assert len(sampled) == (4 if make is gkd else 8)


def seq2seq(folder, **arguments):
    settings = SETTINGS | {"predict_with_generate": True, "generation_max_length": 14}
    return Seq2SeqTrainer(args=Seq2SeqTrainingArguments(str(folder), **settings), **arguments)


def padded_llama():
    return models.small(pad_token_id=0)


def examples(side):
    inputs = batch([9, 4, 6, 7], side)
    return Dataset.from_dict(inputs | {"labels": inputs["input_ids"]})


@pytest.mark.parametrize(("make", "side"), [(tiny_t5, "right"), (padded_llama, "left")])
def test_predict_with_generate(make, side, tmp_path, served):
    trainer = seq2seq(tmp_path, model=make(), train_dataset=examples(side))
    callbacks = [*trainer.callback_handler.callbacks]
    with swiftlite.attach(trainer, **{"share_weights": False} | (OPTIONS if side == "left" else {})):
        untrained = trainer.predict(examples(side)).predictions.tolist()
        trainer.train()
        trained = trainer.predict(examples(side)).predictions.tolist()
    assert untrained != trained == trainer.predict(examples(side)).predictions.tolist()
    assert (len(served), trainer.callback_handler.callbacks) == (2, callbacks)


def test_a_new_model_from_model_init_is_served(tmp_path, served):
    trainer = seq2seq(tmp_path, model_init=lambda: models.small(), train_dataset=examples("left"))
    first = trainer.model
    with swiftlite.attach(trainer, **OPTIONS):
        trainer.train()
        assert_greedy_matches(trainer.model)
        assert_greedy_matches(first)
    assert len(served) == 1
    assert "generate" not in vars(trainer.model)


def test_another_adapter_than_the_trainers_goes_to_the_original(tmp_path, served, caplog):
    trainer = seq2seq(tmp_path, model=(model := models.with_lora(models.small())))
    with swiftlite.attach(trainer, **OPTIONS):
        assert_greedy_matches(model)
        with model.disable_adapter():
            assert_greedy_matches(model, models.small())
    assert len(served) == 1
    assert "disable_adapter" in warnings_in(caplog)[0]


def test_the_model_does_not_keep_its_trainer_alive(tmp_path):
    trainer = seq2seq(tmp_path, model=(model := models.small()))
    swiftlite.attach(trainer, **OPTIONS)
    assert_greedy_matches(model)
    trainer = weakref.ref(trainer)
    gc.collect()
    assert trainer() is None
    assert "generate" not in vars(model)


def test_the_next_trainer_of_a_model_detaches_the_last(tmp_path, served):
    model = models.small()
    first = swiftlite.attach(seq2seq(tmp_path, model=model), **OPTIONS)
    with swiftlite.attach(seq2seq(tmp_path, model=model), **OPTIONS) as second:
        assert_greedy_matches(model)
        assert served == [second.engine]
    with pytest.raises(swiftlite.EngineError, match="detached"):
        _ = first.engine
