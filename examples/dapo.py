"""DAPO with partial rollouts: teach a small model to answer sums correctly and briefly.

Groups whose rewards are all equal are left out, and answers that are unfinished at a step go on under the new weights.
`reward` and `length` are means over all that was sampled for a step, `dropped` counts the groups left out, and `stale`
is the share of the batch's tokens that the weights before the last update sampled.
"""

import argparse
import itertools
import logging
import random
import re
import statistics
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from swiftlite import InferEngine, RequestConfig, load_engine, rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUPS, SAMPLES = 4, 8
MAX_TOKENS, FREE_TOKENS = 24, 12
CLIP_LOW, CLIP_HIGH = 0.2, 0.28

Chat = list[dict[str, str]]


@dataclass
class Step:
    reward: float
    length: float
    dropped: int
    stale: float
    example: str


def sums() -> Iterator[Chat]:
    dice = random.Random(0)
    while True:
        question = f"What is {dice.randint(1, 9)} + {dice.randint(1, 9)}?"
        yield [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]


def reward(prompt: Chat, group: rollout.RolloutBatch) -> torch.Tensor:
    """1 for ending on the right number, less a penalty that grows to 1 between FREE_TOKENS and MAX_TOKENS."""
    total = sum(map(int, re.findall(r"\d+", prompt[-1]["content"])))
    correct = torch.tensor([re.findall(r"\d+", text)[-1:] == [str(total)] for text in group.texts])
    overlong = (group.completion_mask.sum(1) - FREE_TOKENS).clamp(min=0) / (MAX_TOKENS - FREE_TOKENS)
    return correct.float() - overlong


def summed_loss(policy: torch.nn.Module, group: rollout.RolloutBatch) -> torch.Tensor:
    """The ratio is to the logprob that each token was sampled with, whichever version that was."""
    input_ids = torch.cat([group.prompt_ids, group.completion_ids], dim=1)
    position_ids = (group.attention_mask.cumsum(1) - 1).clamp(min=0)
    width = group.completion_ids.shape[1]
    logits = policy(input_ids, group.attention_mask, position_ids=position_ids, logits_to_keep=width + 1).logits
    logprobs = logits[:, :-1].log_softmax(-1).gather(2, group.completion_ids[..., None])[..., 0]
    ratio = (logprobs - group.logprobs).exp()
    advantages = ((group.rewards - group.rewards.mean()) / group.rewards.std())[:, None]
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP_LOW, 1 + CLIP_HIGH) * advantages)
    return -(gain * group.completion_mask).sum()


def train(policy: torch.nn.Module, engine: InferEngine, steps: int, learning_rate: float = 3e-4) -> Iterator[Step]:
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], lr=learning_rate)
    seen: list[rollout.RolloutBatch] = []

    def has_signal(group: rollout.RolloutBatch) -> bool:
        return bool(group.rewards.max() > group.rewards.min())

    def keep(group: rollout.RolloutBatch) -> bool:
        seen.append(group)
        return has_signal(group)

    config = RequestConfig.for_rollout(n=SAMPLES, max_tokens=MAX_TOKENS, seed=0)
    batches = rollout.stream_batches(engine, sums(), config, groups=GROUPS, reward=reward, keep=keep, max_staleness=1)
    with closing(batches):
        for batch in itertools.islice(batches, steps):
            for index in batch.group.unique():
                loss = summed_loss(policy, batch[batch.group == index])
                (loss / batch.completion_mask.sum()).backward()  # each token weighs the same, however long its answer
            optimizer.step()
            optimizer.zero_grad()

            versions = batch.weight_versions[batch.completion_mask == 1]
            sampled = rollout.RolloutBatch.cat(seen or [batch])
            yield Step(
                reward=sampled.rewards.mean().item(),
                length=statistics.mean(sampled.completion_mask.sum(1).tolist()),
                dropped=sum(not has_signal(group) for group in seen),
                stale=(versions < engine.weight_version).float().mean().item(),
                example=batch.texts[0],
            )
            seen.clear()
            engine.update_weights(policy)


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args(command_line)

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    policy = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    with load_engine(policy) as engine:
        print("step  reward  length  dropped  stale  example")
        for number, step in enumerate(train(policy, engine, arguments.steps), 1):
            print(
                f"{number:4}  {step.reward:6.2f}  {step.length:6.1f}  {step.dropped:7}  {step.stale:5.0%}  "
                f"{step.example!r}"
            )


if __name__ == "__main__":
    # They warn of what this does not use: 4-bit kernels, and a token for the hub.
    for library in ("bitsandbytes", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    main()
