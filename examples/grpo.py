"""GRPO in one page: teach a small model to answer sums correctly and briefly.

The engine holds its own copy of the weights, so each step has to send it the trainer's. `gap` is the proof that they
arrived: the largest difference between the engine's logprobs for the sampled tokens and the trainer's.

To generate on a server, give both commands the same $SWIFTLITE_ADMIN_KEY:

    swift deploy --model HuggingFaceTB/SmolLM2-135M-Instruct --torch_dtype float32
    python examples/grpo.py --server http://127.0.0.1:8000
"""

import argparse
import logging
import os
import random
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from swiftlite import InferEngine, InferRequest, InferResponse, RequestConfig, load_engine

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, MAX_TOKENS = 4, 8, 12
MAX_GAP = 1e-4


@dataclass
class Step:
    reward: float
    tokens_per_second: float
    sync_seconds: float
    gap: float
    example: str


def ask(a: int, b: int) -> InferRequest:
    return InferRequest(
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    )


def reward(text: str, finished: bool, total: int) -> float:
    """Half for ending on the right number, and the other half for also stopping in time."""
    correct = re.findall(r"\d+", text)[-1:] == [str(total)]
    return correct * (0.5 + 0.5 * finished)


def trainer_logprobs(policy: torch.nn.Module, response: InferResponse) -> list[torch.Tensor]:
    """For each choice, the logprobs of exactly the ids that the engine sampled."""
    rows = [torch.tensor(response.prompt_token_ids + choice.token_ids) for choice in response.choices]
    input_ids = pad_sequence(rows, batch_first=True)  # padding on the right needs no mask
    answers = input_ids[:, len(response.prompt_token_ids) :]
    logits = policy(input_ids[:, :-1], logits_to_keep=answers.shape[1], use_cache=False).logits
    logprobs = logits.log_softmax(-1).gather(2, answers[..., None])[..., 0]
    return [row[: len(choice.token_ids)] for row, choice in zip(logprobs, response.choices, strict=True)]


def train(policy: torch.nn.Module, engine: InferEngine, steps: int, learning_rate: float = 3e-4) -> Iterator[Step]:
    optimizer = torch.optim.AdamW([p for p in policy.parameters() if p.requires_grad], lr=learning_rate)
    dice = random.Random(0)
    for step in range(steps):
        sums = [(dice.randint(1, 9), dice.randint(1, 9)) for _ in range(PROMPTS)]
        config = RequestConfig.for_rollout(n=SAMPLES, max_tokens=MAX_TOKENS, seed=step)
        started = time.perf_counter()
        responses = engine.infer([ask(a, b) for a, b in sums], config, use_tqdm=False)
        tokens = sum(response.usage.completion_tokens for response in responses)
        tokens_per_second = tokens / (time.perf_counter() - started)

        mean_reward = gap = 0.0
        for (a, b), response in zip(sums, responses, strict=True):
            choices = response.choices
            rewards = torch.tensor([reward(c.message.content, c.finish_reason == "stop", a + b) for c in choices])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            logprobs = trainer_logprobs(policy, response)
            # One update for each batch of rollouts keeps the importance ratio at 1, so there is nothing to clip.
            loss = -sum(advantage * row.sum() for advantage, row in zip(advantages, logprobs, strict=True)) / tokens
            loss.backward()
            sampled = torch.tensor([logprob for choice in choices for logprob in choice.token_logprobs])
            gap = max(gap, (torch.cat(logprobs) - sampled).abs().max().item())
            mean_reward += rewards.mean().item() / PROMPTS
        optimizer.step()
        optimizer.zero_grad()

        report = engine.update_weights(policy)
        yield Step(mean_reward, tokens_per_second, report.seconds, gap, f"{a} + {b} -> {choices[0].message.content!r}")


def main(command_line: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--model", default=MODEL)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--backend", default="native")
    where.add_argument("--server", metavar="URL")
    parser.add_argument("--replicas", type=int, help="engines on Ray: at $RAY_ADDRESS, or on a local cluster")
    arguments = parser.parse_args(command_line)
    if arguments.server and arguments.replicas:
        parser.error("--replicas is the server's to set")

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    policy = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    if arguments.server:
        engine = load_engine(arguments.server, "remote", admin_key=os.environ.get("SWIFTLITE_ADMIN_KEY"))
        engine.update_weights(policy)  # it may still have those of an earlier run
    else:
        engine = load_engine(policy, arguments.backend, share_weights=False, replicas=arguments.replicas)
    with engine:
        print("step  reward  tokens/s  sync s      gap  example")
        for number, step in enumerate(train(policy, engine, arguments.steps), 1):
            print(
                f"{number:4}  {step.reward:6.2f}  {step.tokens_per_second:8.0f}  {step.sync_seconds:6.2f}  "
                f"{step.gap:7.1e}  {step.example}"
            )
            if not step.gap < MAX_GAP:
                raise SystemExit(f"The engine's logprobs are not the trainer's: the gap is over {MAX_GAP}.")


if __name__ == "__main__":
    # They warn of what this does not use: 4-bit kernels, and a token for the hub.
    for library in ("bitsandbytes", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    main()
