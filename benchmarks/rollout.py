"""Rollout throughput of the native engine beside `model.generate`, on the same prompts in one run.

Eight prompts share a long system prompt and get eight samples each at temperature 1. Answer lengths are fixed, so
every contender writes the same number of tokens. Prefill is timed and loading is not. Each contender has a process
of its own, so that its peak memory is its own. Where vLLM is installed, it has two rows too.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from infer_engines.patching import patches
from swiftlite import InferEngine, InferRequest, RequestConfig, load_engine

SAMPLES = 8
LENGTHS = [32, 48, 64, 64, 80, 96, 128, 192]
SHOTS = 2

Prompts = list[list[int]]
Rollout = Callable[[Prompts, list[int]], int]  # takes prompts and answer lengths, returns the useful tokens written


def read_chats(dataset: Path) -> list[list[dict[str, str]]]:
    """The first rows are worked examples in the system prompt, and the next eight are the questions."""
    with dataset.open(encoding="utf-8") as lines:
        rows = [json.loads(line) for line in itertools.islice(lines, SHOTS + len(LENGTHS))]
    if len(rows) < SHOTS + len(LENGTHS):
        raise SystemExit(f"{dataset} needs {SHOTS + len(LENGTHS)} rows, each with a question and an answer")
    shots = [f"Q: {row['question']}\nA: {row['answer']}" for row in rows[:SHOTS]]
    system = "\n\n".join(["Solve the problem step by step, then give the final answer after ####.", *shots])
    return [
        [{"role": "system", "content": system}, {"role": "user", "content": row["question"]}] for row in rows[SHOTS:]
    ]


def read_prompts(model: str, dataset: Path) -> Prompts:
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(read_chats(dataset), add_generation_prompt=True, return_dict=False)


def native(model: str, device: str, dtype: str, *, shared: bool = False) -> Rollout:
    source = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device) if shared else model
    return through(load_engine(source, device=device, dtype=dtype, share_weights=shared))


def through(engine: InferEngine) -> Rollout:
    def rollout(prompts: Prompts, lengths: list[int]) -> int:
        engine.flush_cache()
        configs = [
            RequestConfig.for_rollout(n=SAMPLES, max_tokens=length, ignore_eos=True, seed=seed)
            for seed, length in enumerate(lengths)
        ]
        responses = engine.infer([InferRequest(token_ids=prompt) for prompt in prompts], configs, use_tqdm=False)
        return sum(response.usage.completion_tokens for response in responses)

    return rollout


def native_shared(model: str, device: str, dtype: str) -> Rollout:
    return native(model, device, dtype, shared=True)


def generate_padded(model: str, device: str, dtype: str) -> Rollout:
    module = AutoModelForCausalLM.from_pretrained(model, dtype=dtype).to(device)

    def rollout(prompts: Prompts, lengths: list[int]) -> int:
        width = max(map(len, prompts))
        input_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=device)
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=device)
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "num_return_sequences": SAMPLES}
        output = module.generate(
            input_ids, attention_mask=mask, min_new_tokens=max(lengths), max_new_tokens=max(lengths), **sampling
        )
        return sum(SAMPLES * min(length, output.shape[1] - width) for length in lengths)

    return rollout


def generate_by_group(model: str, device: str, dtype: str) -> Rollout:
    padded = generate_padded(model, device, dtype)
    return lambda prompts, lengths: sum(padded([p], [length]) for p, length in zip(prompts, lengths, strict=True))


def vllm(model: str, device: str, dtype: str) -> Rollout:
    return through(load_engine(model, "vllm", device=device, dtype=dtype))


def vllm_directly(model: str, device: str, dtype: str) -> Rollout:
    """With the arguments that our backend passes, and text and logprobs as ours has."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    patches.apply("vllm-cpu-seeded-chunks")  # or it crashes on these prompts
    on_cpu = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 30} if device == "cpu" else {}
    llm = LLM(model, dtype=dtype, logprobs_mode="processed_logprobs", generation_config="vllm", **on_cpu)

    def rollout(prompts: Prompts, lengths: list[int]) -> int:
        llm.reset_prefix_cache()
        settings = [
            SamplingParams(n=SAMPLES, max_tokens=length, ignore_eos=True, seed=seed, logprobs=0)
            for seed, length in enumerate(lengths)
        ]
        results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)
        return sum(len(output.token_ids) for result in results for output in result.outputs)

    return rollout


BASELINES = {"generate, one padded batch": generate_padded, "generate, one call a group": generate_by_group}
OURS = {"native": native, "native, on the trainer's tensors": native_shared}
VLLM = {"vLLM, called directly": vllm_directly, "vllm backend": vllm}


def measure(name: str, arguments: argparse.Namespace, prompts: Prompts) -> tuple[int, float, float]:
    """Tokens, seconds, and the process's peak resident memory in GB."""
    disable_progress_bar()
    rollout = (BASELINES | OURS | VLLM)[name](arguments.model, arguments.device, arguments.dtype)
    rollout([prompts[0][:16]], [2])  # warm-up
    started = time.perf_counter()
    tokens = rollout(prompts, LENGTHS)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return tokens, seconds, peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--dataset", type=Path, default=Path(__file__).with_name("problems.jsonl"), help="JSONL like GSM8K's"
    )
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--skip", metavar="REGEX", help="leave out the rows whose names match")
    arguments = parser.parse_args()

    prompts = read_prompts(arguments.model, arguments.dataset)
    common = sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, zip(*prompts, strict=False)))
    print(f"{arguments.model} in {arguments.dtype} on {arguments.device}, {torch.get_num_threads()} threads")
    print(
        f"{len(prompts)} prompts of {min(map(len, prompts))} to {max(map(len, prompts))} tokens, {common} in common\n"
    )
    print(f"{'':34}{'tokens':>7}{'seconds':>9}{'tokens/s':>10}{'peak GB':>9}{'vs best generate':>18}")
    rates = {}
    for name in BASELINES | OURS | (VLLM if find_spec("vllm") else {}):
        if arguments.skip and re.search(arguments.skip, name):
            continue
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            tokens, seconds, peak = process.submit(measure, name, arguments, prompts).result()
        rates[name] = tokens / seconds
        best = max(rates.get(baseline, 0) for baseline in BASELINES)
        ratio = f"{rates[name] / best:.1f}x" if best and name not in BASELINES else ""
        print(f"{name:34}{tokens:7}{seconds:9.1f}{rates[name]:10.1f}{peak:9.2f}{ratio:>18}", flush=True)


if __name__ == "__main__":
    main()
