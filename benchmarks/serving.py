"""`swift deploy` under load on loopback: its rate against the same engine's in process, and then a storm.

In the storm a third of the clients keep disconnecting, and a trainer keeps sending weights. No other client may lose
an answer or get one from the wrong weights, and no block may leak.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import math
import os
import random
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForCausalLM, PreTrainedModel
from workloads import MODEL, PROBLEMS

from swiftlite import InferEngine, InferRequest, RequestConfig, load_engine

TARGET = 0.9
TOLERANCE = 1e-3  # of a logprob. The two sets of weights must be ten times as far apart
PATIENCE = 300  # seconds
SAMPLING = {"temperature": 1.0, "ignore_eos": True}
QUESTIONS = [json.loads(line)["question"] for line in PROBLEMS.read_text(encoding="utf-8").splitlines()]


@dataclass(frozen=True)
class Question:
    messages: list[dict[str, str]]
    tokens: int

    @classmethod
    def number(cls, number: int) -> "Question":
        """The number leads, so that only the system prompt comes from the prefix cache."""
        text = f"{number}. {QUESTIONS[number % len(QUESTIONS)]}"
        return cls([{"role": "user", "content": text}], random.Random(number).randint(16, 64))


@dataclass
class Answer:
    prompt_ids: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish_reason: str | None = None


@contextlib.contextmanager
def deployed(model: str, admin_key: str) -> Iterator[str]:
    command = [Path(sys.executable).with_name("swift"), "deploy", "--model", model, "--port", "0"]
    command += ["--device_map", "cpu", "--torch_dtype", "float32"]
    variables = {name: value for name, value in os.environ.items() if name != "SWIFTLITE_API_KEY"}
    variables["SWIFTLITE_ADMIN_KEY"] = admin_key
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as server:
        try:
            if not (ready := server.stdout.readline()):
                raise SystemExit("The server did not start.")
            yield ready.split()[-1]
        finally:
            server.terminate()


async def ask(
    http: aiohttp.ClientSession, question: Question, *, logprobs: bool = False, leave_after: float = math.inf
) -> Answer:
    body = {"messages": question.messages, "max_tokens": question.tokens, "logprobs": logprobs, **SAMPLING}
    answer = Answer()
    async with http.post("/v1/chat/completions", json=body | {"stream": True, "return_token_ids": True}) as response:
        async for line in response.content:
            if line.startswith(b"data: {") and "error" not in (event := json.loads(line[6:])):
                [choice] = event["choices"]
                answer.prompt_ids += event.get("prompt_token_ids", [])
                answer.token_ids += choice["token_ids"]
                answer.logprobs += [token["logprob"] for token in choice["logprobs"]["content"]] if logprobs else []
                answer.versions += choice["weight_versions"]
                answer.finish_reason = choice["finish_reason"]
            if len(answer.token_ids) >= leave_after:
                response.close()
                break
    return answer


async def rate(count_tokens: Callable[[Question], Awaitable[int]], questions: list[Question], clients: int) -> float:
    """Each client asks its next question when it has the last one's answer."""
    waiting = iter(questions)

    async def client() -> int:
        return sum([await count_tokens(question) for question in waiting])

    started = time.perf_counter()
    tokens = sum(await asyncio.gather(*(client() for _ in range(clients))))
    if tokens != sum(question.tokens for question in questions):
        raise SystemExit("Tokens were lost with no storm.")
    return tokens / (time.perf_counter() - started)


async def compare(engine: InferEngine, http: aiohttp.ClientSession, clients: int, rounds: int) -> None:
    """The server streams. The engine does not, since whole answers are its quickest way."""

    async def in_process(question: Question) -> int:
        config = RequestConfig(max_tokens=question.tokens, **SAMPLING)
        return (await engine.infer_async(InferRequest(question.messages), config)).usage.completion_tokens

    async def served(question: Question) -> int:
        return len((await ask(http, question)).token_ids)

    for side in (in_process, served):
        await rate(side, [Question(Question.number(-1).messages, 2 + n % 8) for n in range(clients)], clients)
    print(f"{'round':>6}{'in process':>12}{'served':>9}{'ratio':>8}   (tokens/s, {clients} clients)")
    ratios = []
    for round_ in range(rounds):
        questions = [Question.number(2 * clients * round_ + n) for n in range(2 * clients)]
        sides = [served, in_process] if round_ % 2 else [in_process, served]
        rates = {side: await rate(side, questions, clients) for side in sides}
        ratios.append(rates[served] / rates[in_process])
        print(f"{round_ + 1:6}{rates[in_process]:12.0f}{rates[served]:9.0f}{ratios[-1]:8.1%}", flush=True)
    print(f"The server keeps {statistics.mean(ratios):.1%} of the rate. The target is {TARGET:.0%}.")


class Policy:
    """Its odd versions have other weights than its even ones, so that an answer from the wrong ones shows."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    @contextlib.contextmanager
    def at(self, version: int) -> Iterator[PreTrainedModel]:
        # By a power of two, which is undone exactly.
        values = [weight.data for name, weight in self._model.named_parameters() if ".0.self_attn.v_proj" in name]
        for weight in values:
            weight *= 2 ** (version % 2)
        yield self._model
        for weight in values:
            weight /= 2 ** (version % 2)

    @torch.no_grad()
    def gap(self, answer: Answer, version: int) -> float:
        with self.at(version) as model:
            logits = model(torch.tensor([answer.prompt_ids + answer.token_ids])).logits[
                0, len(answer.prompt_ids) - 1 : -1
            ]
        wanted = logits.log_softmax(-1).gather(1, torch.tensor(answer.token_ids)[:, None])[:, 0]
        return (wanted - torch.tensor(answer.logprobs)).abs().max().item()


async def storm(trainer: InferEngine, policy: Policy, http: aiohttp.ClientSession, clients: int, updates: int) -> bool:
    questions = map(Question.number, itertools.count(10**6))
    answers: list[tuple[Question, Answer, int]] = []  # each with the version that was in place when it was asked
    version, disconnects, over = 0, 0, False

    async def stay() -> None:
        while not over:
            question, asked_at, answer = next(questions), version, Answer()
            with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                answer = await ask(http, question, logprobs=True)
            answers.append((question, answer, asked_at))

    async def leave(dice: random.Random) -> None:
        """Mostly after some tokens, and not seconds, so that a slower machine does not get more prompts for each."""
        nonlocal disconnects
        while not over:
            endless = Question(next(questions).messages, 2000)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(dice.uniform(0, 0.1) if dice.random() < 0.2 else None):
                    await ask(http, endless, leave_after=dice.randint(1, 48))
            disconnects += 1

    async def after_a_wave_of_answers() -> None:
        enough = len(answers) + clients // 2
        while len(answers) < enough:
            await asyncio.sleep(0.1)

    def update(number: int) -> int:
        with policy.at(number) as model:
            return trainer.update_weights(model, in_flight="keep" if number % 2 else "wait").version

    async with asyncio.TaskGroup() as crowd:
        for n in range(clients):
            crowd.create_task(leave(random.Random(n)) if n % 3 == 2 else stay())
        for number in range(1, updates + 1):
            await after_a_wave_of_answers()
            version = await asyncio.to_thread(update, number)
        await after_a_wave_of_answers()
        over = True

    lost = sum((len(it.token_ids), it.finish_reason) != (question.tokens, "length") for question, it, _ in answers)
    stale = sum(min(it.versions, default=asked_at) < asked_at for _, it, asked_at in answers)
    pure = [[it for _, it, asked_at in answers if {*it.versions} == {asked_at} == {n}][:2] for n in range(updates + 1)]
    checked = [(answer, number) for number, some in enumerate(pure) for answer in some]
    right = max(policy.gap(answer, number) for answer, number in checked)
    wrong = min(policy.gap(answer, number + 1) for answer, number in checked)
    held = await held_at_rest(http)
    print(f"\nThe storm: {len(answers)} answers, {disconnects} disconnects, {updates} updates.")
    print(f"Answers lost: {lost}. From weights older than their request: {stale}.")
    print(
        f"{len(checked)} answers of {sum(map(bool, pure))} versions are within {right:.1e} of a forward pass,", end=" "
    )
    print(f"and at least {wrong:.1e} from one with the other weights.")
    print(f"Held afterwards: {', '.join(f'{name} {value:g}' for name, value in held.items())}.")
    return not (lost or stale or any(held.values())) and right < TOLERANCE < wrong / 10


async def held_at_rest(http: aiohttp.ClientSession) -> dict[str, float]:
    """An abandoned answer would take far longer to run out than this waits."""
    await asyncio.sleep(1)
    async with http.get("/metrics") as response:
        families = {family.name: family for family in text_string_to_metric_families(await response.text())}
    names = ("kv_blocks_used", "sequences_running", "sequences_waiting", "requests_admitted")
    return {name: families[f"swiftlite_{name}"].samples[0].value for name in names}


async def measure(url: str, admin_key: str, options: argparse.Namespace) -> bool:
    unlimited, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(PATIENCE)
    async with aiohttp.ClientSession(url, connector=unlimited, timeout=timeout) as http:
        if options.rounds:
            with load_engine(options.model, device="cpu", dtype="float32") as engine:
                await compare(engine, http, options.clients, options.rounds)
        if not options.updates:
            return True
        policy = Policy(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32))
        with load_engine(url, backend="remote", admin_key=admin_key, timeout=PATIENCE) as trainer:
            return await storm(trainer, policy, http, options.clients, options.updates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="one of Llama's kind, with a chat template")
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2, help="of the comparison; 0 leaves it out")
    parser.add_argument("--updates", type=int, default=3, help="in the storm; 0 leaves it out")
    options, admin_key = parser.parse_args(), secrets.token_hex()
    with deployed(options.model, admin_key) as url:
        if not asyncio.run(measure(url, admin_key, options)):
            raise SystemExit("The server failed in the storm.")


if __name__ == "__main__":
    main()
