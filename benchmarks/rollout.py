"""The native engine's speed beside `model.generate`, vLLM where it is installed, and the machine's limit.

Prefill is timed and loading is not. Each measurement has a process of its own, so that its peak memory is its own.
"""

import argparse
import re
import resource
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import torch
import workloads
from contenders import CONTENDERS
from limit import Machine, least_seconds
from processes import apart
from transformers.utils.logging import disable_progress_bar
from workloads import Workload

# `generate` cannot batch answers of different lengths, and with one prompt its two set-ups are the same.
LEFT_OUT = {"one stream": "padded|shared", "unrelated prompts": "generate|shared"}


def measure(name: str, arguments: argparse.Namespace, workload: Workload) -> tuple[float, float]:
    """Tokens a second, and the process's peak resident memory in GB."""
    disable_progress_bar()
    run = CONTENDERS[name](arguments.model, arguments.device, arguments.dtype)
    # A GPU compiles kernels and captures graphs for each shape at its first use.
    run(Workload([workload.prompts[0][:16]], [2], workload.samples) if arguments.device == "cpu" else workload)
    started = time.perf_counter()
    tokens = run(workload)
    seconds = time.perf_counter() - started
    if tokens != workload.tokens:
        raise SystemExit(f"{name} wrote {tokens} tokens of {workload.tokens}")
    return tokens / seconds, peak_gb()


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def compare(case: str, workload: Workload, arguments: argparse.Namespace) -> None:
    patterns = [LEFT_OUT.get(case), arguments.skip, None if find_spec("vllm") else "vLLM"]
    names = [name for name in CONTENDERS if not any(re.search(pattern, name) for pattern in patterns if pattern)]
    runs = defaultdict(list)
    before = apart(Machine.measure, arguments.device, arguments.dtype)
    for turn in range(arguments.rounds):
        for name in reversed(names) if turn % 2 else names:
            runs[name].append(apart(measure, name, arguments, workload))
    after = apart(Machine.measure, arguments.device, arguments.dtype)
    machine = Machine(max(before.flops, after.flops), max(before.bytes, after.bytes))
    rates = {name: statistics.median(rate for rate, _ in runs[name]) for name in names}
    peers = [max((rates[name] for name in names if name.startswith(peer)), default=0) for peer in ("generate", "vLLM")]
    limit = workload.tokens / least_seconds(machine, arguments.model, arguments.dtype, workload)

    prompt_tokens = sum(map(len, workload.prompts))
    print(f"\n{case}: {prompt_tokens} tokens in, {workload.tokens} out")
    print(f"The limit is {limit:.0f} tokens/s, at {machine.flops / 1e9:.0f} GFLOP/s and {machine.bytes / 1e9:.0f} GB/s")
    print(f"{'':32}{'tokens/s':>9}{'vs generate':>13}{'vs vLLM':>9}{'of limit':>10}{'peak GB':>9}  each round")
    for name, rate in rates.items():
        ratios = [f"{rate / peer:.1f}x" if peer and name.startswith("native") else "" for peer in peers]
        peak, each = max(peak for _, peak in runs[name]), ", ".join(f"{rate:.1f}" for rate, _ in runs[name])
        print(f"{name:32}{rate:9.1f}{ratios[0]:>13}{ratios[1]:>9}{rate / limit:10.0%}{peak:9.2f}  {each}", flush=True)
    for name, rate in rates.items():
        if (plain := name.removesuffix(", LoRA")) != name and plain in rates:
            print(f"With a LoRA, {plain!r} keeps {rate / rates[plain]:.0%} of its rate")


def compare_on_model(arguments: argparse.Namespace) -> None:
    print(f"{arguments.model} in {arguments.dtype} on {arguments.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.model in workloads.RANDOM_MODELS:
            apart(workloads.save_random_model, folder, arguments.model)
            arguments.model = folder
        cases = {
            "rollout": workloads.rollout(arguments.model, arguments.dataset),
            "one stream": workloads.one_stream(),
            "unrelated prompts": workloads.unrelated(),
        }
        for case, workload in cases.items():
            if re.search(arguments.cases, case):
                compare(case, workload, arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    random_models = ", ".join(workloads.RANDOM_MODELS)
    parser.add_argument("--model", nargs="+", default=[workloads.MODEL], help=f"{random_models} need no download")
    parser.add_argument("--dataset", type=Path, default=workloads.PROBLEMS, help="JSONL like GSM8K's")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=1, help="the median counts")
    parser.add_argument("--cases", metavar="REGEX", default="", help="rollout, one stream, unrelated prompts")
    parser.add_argument("--skip", metavar="REGEX", help="leave out the contenders whose names match")
    arguments = parser.parse_args()
    for model in arguments.model:
        compare_on_model(argparse.Namespace(**vars(arguments) | {"model": model}))


if __name__ == "__main__":
    main()
