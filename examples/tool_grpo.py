"""GRPO with a tool: teach a small model to call `multiply`, and to answer with what it returns.

The loss covers only the model's own tokens, and the tool's result lies between them. `gap` is the largest difference
between the engine's logprobs for those tokens and the trainer's, or nan in a step that had nothing to train on.
"""

import argparse
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from swiftlite import InferEngine, RequestConfig, load_engine, rollout

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, MAX_TOKENS = 2, 8, 24

# This model has no format for tools, so it gets a short one. A model that has its own needs neither template.
CHAT_TEMPLATE = (
    "<|im_start|>system\nTools:{% for tool in tools or [] %} {{ tool.function.name }}{% endfor %}<|im_end|>\n"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
RESPONSE_TEMPLATE = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "tool_calls": {
            "open_pattern": r"call (?P<name>\w+) ",
            "close": "<|im_end|>",
            "content": "json",
            "transform": {"name": "{name}", "arguments": "{content}"},
        }
    },
}
DEMONSTRATION = [
    {"role": "user", "content": "What is 12 times 30?"},
    {"role": "assistant", "content": 'call multiply {"a": 12, "b": 30}'},
    {"role": "tool", "content": "360"},
    {"role": "assistant", "content": "360"},
]


@dataclass
class Step:
    reward: float
    correct: float
    gap: float
    example: list[str]


def multiply(a: int, b: int) -> int:
    """Multiplies two numbers.

    Args:
        a: The first.
        b: The second.
    """
    return int(a) * int(b)


def problem(a: int, b: int) -> dict[str, Any]:
    return {"messages": [*DEMONSTRATION, {"role": "user", "content": f"What is {a} times {b}?"}], "answer": str(a * b)}


def make_env(row: dict[str, Any]) -> rollout.ToolEnv:
    def reward(messages: list[dict[str, Any]]) -> float:
        """Half for getting the product from the tool, and half for ending on it."""
        has_product = any(message["role"] == "tool" and message["content"] == row["answer"] for message in messages)
        return 0.5 * has_product + 0.5 * (re.findall(r"\d+", messages[-1]["content"])[-1:] == [row["answer"]])

    return rollout.ToolEnv([multiply], reward)


def trainer_logprobs(policy: torch.nn.Module, batch: rollout.RolloutBatch) -> torch.Tensor:
    input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], dim=1)
    position_ids = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
    logits = policy(
        input_ids=input_ids,
        attention_mask=batch.attention_mask,
        position_ids=position_ids,
        logits_to_keep=batch.completion_ids.shape[1] + 1,
        use_cache=False,
    ).logits[:, :-1]
    return logits.log_softmax(-1).gather(2, batch.completion_ids[..., None])[..., 0] * batch.completion_mask


def train(policy: torch.nn.Module, engine: InferEngine, steps: int, learning_rate: float = 1e-3) -> Iterator[Step]:
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], lr=learning_rate)
    config, dice = RequestConfig.for_rollout(n=SAMPLES, max_tokens=MAX_TOKENS, seed=0), random.Random(0)
    for step in range(steps):
        rows = [problem(dice.randint(13, 99), dice.randint(13, 99)) for _ in range(PROMPTS)]
        batch = rollout.run_episodes(engine, rows, make_env, config, max_turns=2, step=step)
        gaps = []
        for index in range(PROMPTS):
            group = batch[batch.group == index]
            advantages = (group.rewards - group.rewards.mean()) / (group.rewards.std() + 1e-4)
            if advantages.any():  # equal rewards teach nothing
                logprobs = trainer_logprobs(policy, group)
                (-(advantages[:, None] * logprobs).sum() / batch.completion_mask.sum()).backward()
                gaps.append((logprobs - group.logprobs).abs().max().item())
        optimizer.step()
        optimizer.zero_grad()
        engine.update_weights(policy)

        example = [message["content"] for message in batch.messages[0][len(DEMONSTRATION) :]]
        gap = max(gaps, default=torch.nan)
        yield Step(batch.rewards.mean().item(), (batch.rewards == 1).float().mean().item(), gap, example)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template, tokenizer.response_template = CHAT_TEMPLATE, RESPONSE_TEMPLATE
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    # The backward pass then stops a third of the way down.
    last_layers = r".*\.2\d\..*_proj"
    policy = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=last_layers))
    with load_engine(policy, tokenizer=tokenizer, share_weights=False) as engine:
        print("step  reward  correct      gap  example")
        for number, step in enumerate(train(policy, engine, arguments.steps), 1):
            print(f"{number:4}  {step.reward:6.2f}  {step.correct:7.2f}  {step.gap:7.1e}  {step.example}", flush=True)


if __name__ == "__main__":
    main()
