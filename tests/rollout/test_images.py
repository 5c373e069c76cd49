"""A rollout with images carries all that the trainer's forward pass needs."""

import pytest
import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from swiftlite import InferRequest, InvalidRequestError, rollout
from tests.support import oracle, vision
from tests.support.engines import rollout as config
from tests.support.vision import chat, picture

FIRST, SECOND = picture(1), picture(2, size=(60, 130))


@torch.no_grad()
def assert_trainable(model, batch):
    input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], dim=1)
    logits = model(input_ids=input_ids, attention_mask=batch.attention_mask, **batch.model_inputs).logits
    logprobs = logits[:, batch.prompt_ids.shape[1] - 1 : -1].log_softmax(-1).gather(2, batch.completion_ids[..., None])
    torch.testing.assert_close(logprobs[..., 0] * batch.completion_mask, batch.logprobs, atol=oracle.TOLERANCE, rtol=0)


@pytest.mark.parametrize("kind", [*vision.KINDS, "gemma3"])
def test_model_inputs_of_rows_with_none_one_and_two_images(load, kind):
    model, processor = vision.tiny_vlm(kind)
    prompts = [InferRequest("<image>What is this?", [FIRST]), "Only text", chat([SECOND, " and ", FIRST])]
    batch = rollout.generate(load(model, tokenizer=processor), prompts, config(n=2))
    assert_trainable(model, batch)
    assert batch.to("meta").model_inputs["pixel_values"].is_meta


def test_text_alone_has_no_model_inputs(load):
    model, processor = vision.tiny_vlm("llava")
    assert rollout.generate(load(model, tokenizer=processor), ["Hi"], config()).model_inputs == {}


def test_bad_image_is_named(load):
    model, processor = vision.tiny_vlm("llava")
    with pytest.raises(InvalidRequestError, match=r"gone\.png.*no such file"):
        rollout.generate(load(model, tokenizer=processor), [InferRequest("<image>", ["gone.png"])], config())


@pytest.mark.parametrize("kind", vision.KINDS)
def test_environment_answers_with_images(load, tmp_path, kind):
    class Screen:
        def __init__(self):
            self.shots = [FIRST, SECOND]

        def step(self, messages):
            if not self.shots:
                return None
            self.shots.pop().save(path := tmp_path / f"{id(self)}.png")  # each over the one before
            return {"role": "user", "content": [{"type": "image", "path": str(path)}, {"type": "text", "text": "Now"}]}

    model, processor = vision.tiny_vlm(kind)
    ends_soon = config(n=2, max_tokens=40, stop_token_ids=list(range(50, 200)))
    prompts = [InferRequest("<image>Play", [picture(3)]), "Play blind"]
    batch = rollout.run_episodes(load(model, tokenizer=processor), prompts, Screen, ends_soon, max_turns=3)
    assert [len(messages) for messages in batch.messages] == [6] * 4
    assert_trainable(model, batch)
    seen = [picture(3), SECOND, FIRST] * 2 + [SECOND, FIRST] * 2
    pixels = batch.model_inputs["pixel_values"]
    expected = [processor.image_processor([image], return_tensors="pt")["pixel_values"] for image in seen]
    assert torch.equal(pixels[pixels != 0], torch.cat([each[each != 0] for each in expected]))


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'", "ignore:.*pin_memory")
def test_trl_trains_on_what_the_engine_saw(tmp_path):
    model, processor = vision.tiny_vlm("llava")
    hook, gaps = rollout.trl_rollout(), []
    translucent = FIRST.convert("RGBA")
    translucent.putalpha(100)

    class Trainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            input_ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
            mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], dim=1)
            with torch.no_grad():
                logits = self.model(input_ids=input_ids, attention_mask=mask, pixel_values=batch["pixel_values"]).logits
            answers = batch["completion_ids"]
            logprobs = logits[:, -answers.shape[1] - 1 : -1].log_softmax(-1).gather(2, answers[..., None])[..., 0]
            gaps.append(((logprobs - batch["sampling_per_token_logps"]) * batch["completion_mask"]).abs().max())
            return batch

    rows = {"prompt": [[{"role": "user", "content": "What is this?"}]] * 2, "image": [translucent, SECOND]}
    sizes = {"max_steps": 2, "per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 4}
    quiet = {"bf16": False, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
    Trainer(
        model=model,
        processing_class=processor,
        reward_funcs=lambda completion_ids, **columns: [float(ids[0] % 7) for ids in completion_ids],
        train_dataset=Dataset.from_dict(rows),
        rollout_func=hook,
        args=GRPOConfig(output_dir=str(tmp_path), learning_rate=1e-2, **sizes, **quiet),
    ).train()
    assert len(gaps) == 2
    assert max(gaps) < oracle.TOLERANCE
