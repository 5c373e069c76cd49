"""`attach` through images, evaluation, resuming and callbacks."""

import pytest
import torch
from peft import LoraConfig
from transformers import TrainerCallback

from swiftlite import attach
from tests.support import models, oracle, trl, vision
from tests.support.engines import probe
from tests.support.trl import CHATS, GAP, logged, make_trainer, record

pytestmark = pytest.mark.filterwarnings("ignore:.*pin_memory")


def test_engine_of_the_users_follows_shared_tensors_after_a_tool_loop(tmp_path, load):
    trainer = make_trainer(tmp_path, tools=[trl.double], max_steps=1, **trl.tool_caller())
    attach(trainer, engine := load(trainer.model, tokenizer=trainer.processing_class))
    trainer.train()
    probe(engine)
    trainer.model.load_state_dict(models.tiny(seed=1, vocab_size=trainer.model.config.vocab_size).state_dict())
    oracle.assert_matches(trainer.model, probe(engine))


def test_greedy_answers_are_those_of_trls_own_generation(tmp_path):
    def answers(**generation_kwargs):
        greedy = {"do_sample": False, "max_new_tokens": 6, "num_beams": 1} | generation_kwargs
        trainer = make_trainer(tmp_path, top_k=9, repetition_penalty=1.5, generation_kwargs=greedy)
        with attach(trainer):
            ours = trainer._generate(CHATS[:2])[1]
        assert ours == trainer._generate(CHATS[:2])[1]
        return ours[0]

    plain = answers()
    assert answers(suppress_tokens=[plain[0]])[0] != plain[0]
    assert answers(eos_token_id=plain[2]) == plain[:3]


def test_images(tmp_path):
    model, processor = vision.tiny_vlm("llava")
    translucent = vision.picture().convert("RGBA")
    translucent.putalpha(100)
    rows = {"prompt": CHATS[:2], "image": [translucent, vision.picture(1)]}
    model.lm_head.register_forward_hook(  # so that the image token would be sampled
        lambda module, inputs, logits: logits.index_fill(-1, torch.tensor(model.config.image_token_id), 50)
    )
    with attach(trainer := make_trainer(tmp_path, "RLOO", model, rows, processing_class=processor, max_steps=1)):
        calls = record(trainer, check=False)
        trainer.train()
    assert not any(model.config.image_token_id in ids for ids in calls[0].completions)

    model, processor = vision.tiny_vlm("llava")
    with attach(trainer := make_trainer(tmp_path, "GRPO", model, rows, processing_class=processor, logging_steps=1)):
        trainer.train()
    assert max(logged(trainer, GAP)) < oracle.TOLERANCE


def test_resumed_run_samples_as_the_unbroken_one(tmp_path):
    def run(resume):
        every_step = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
        trainer = make_trainer(tmp_path, max_steps=4, per_device_eval_batch_size=16, **every_step)
        with attach(trainer, share_weights=False):
            calls = record(trainer, check=resume is not None)
            trainer.train(resume_from_checkpoint=resume)
        return [(call.step, call.completions) for call in calls]

    unbroken = run(None)
    assert [step for step, _ in unbroken] == [0, 1, 2, 2, 3, 4]
    assert run(str(tmp_path / "checkpoint-2")) == unbroken[3:]


def test_weights_that_change_at_the_same_step(tmp_path):
    trainer = make_trainer(tmp_path, "RLOO", max_steps=1, per_device_eval_batch_size=16)
    with attach(trainer, share_weights=False):
        calls = record(trainer)
        for seed, run in enumerate([trainer.evaluate, trainer.evaluate, trainer.train, trainer.train], 1):
            trainer.model.load_state_dict(models.tiny(seed=seed).state_dict())
            run()
    assert [call.step for call in calls] == [0] * 4


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("is_given", [False, True], ids=["own", "given"])
def test_engine_of_the_handle_is_awake_and_current(tmp_path, load, is_given, lora):
    checked = []

    class Evaluation(TrainerCallback):
        def check(self, *args, **kwargs):
            checked.append(oracle.assert_matches(trainer.model, probe(handle.engine)))

        on_train_begin = on_optimizer_step = on_step_end = check

    trainer = make_trainer(tmp_path, peft_config=LoraConfig(target_modules="all-linear") if lora else None)
    trainer.add_callback(Evaluation())
    handle = attach(trainer, load(models.tiny(seed=1))) if is_given else attach(trainer, share_weights=False)
    with handle:
        record(trainer)
        trainer.train()
    assert len(checked) == 5
