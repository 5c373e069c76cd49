"""A plugin for ms-swift: rewards, a scheduler, and a callback that holds each rollout against the trainer's model."""

import json
from pathlib import Path

import torch
from swift.callbacks import TrainerCallback, callbacks_map
from swift.rewards import ORM, orms
from swift.rollout import MultiTurnScheduler, multi_turns
from swift.rollout.gym_env import Env, envs


class Vowels(ORM):
    def __call__(self, completions, **columns):
        return [sum(map(text.count, "aeiou")) + len(text) / 7 for text in completions]


class AsksAgain(MultiTurnScheduler):
    """Episodes end at different turns, and all of the second rank's after the first."""

    def check_finished(self, infer_request, response_choice, current_turn):
        is_second_rank = torch.distributed.is_initialized() and torch.distributed.get_rank() == 1
        return is_second_rank or current_turn >= 2 + len(response_choice.token_ids) % 2

    def step(self, infer_request, response_choice, current_turn):
        infer_request.messages.append({"role": "user", "content": "Are you sure?"})
        return {"infer_request": infer_request}


class Generous(Env):
    async def reset(self, config):
        return "Go", {}, ""

    async def step(self, action):
        return "Again", 100.0, True, {}

    async def close(self):
        pass


class Witness(TrainerCallback):
    def on_train_begin(self, args, state, control, **others):
        prepare = self.trainer._prepare_batch_inputs

        def watched(samples):
            batches = prepare(samples)
            record = {
                "step": state.global_step,
                "sampled": [sample.response_token_ids for sample in samples],
                "engine_logprobs": [value for sample in samples for turn in sample.rollout_logprobs for value in turn],
                "trained": [],
                "trainer_logprobs": [],
            }
            for batch in batches:
                token_ids, logprobs = self.forward(batch)
                record["trained"] += token_ids.tolist()
                record["trainer_logprobs"] += logprobs.tolist()
            with Path(args.output_dir, f"rollouts-{args.process_index}.jsonl").open("a") as file:
                print(json.dumps(record), file=file)
            return batches

        self.trainer._prepare_batch_inputs = watched

    def forward(self, batch):
        """The ids that the trainer will train on, and its own logprobs of them."""
        inputs = dict(batch["model_inputs"])
        if grpo := batch.get("grpo_batch"):
            mask = grpo.completion_mask.bool()
            return inputs["input_ids"][:, -mask.shape[1] :][mask], grpo.old_per_token_logps[mask]
        labels = inputs.pop("labels")[:, 1:]
        with torch.no_grad():
            logits = self.trainer.model(**inputs).logits[:, :-1][labels != -100] / self.trainer.temperature
        token_ids = labels[labels != -100]
        return token_ids, logits.log_softmax(-1).gather(1, token_ids[:, None])[:, 0]


orms["vowels"] = Vowels
multi_turns["asks_again"] = AsksAgain
envs["generous"] = Generous
callbacks_map["witness"] = Witness
