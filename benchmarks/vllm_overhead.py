"""What the vllm backend costs over calling vLLM directly. Run it where vLLM is installed.

Whole rollouts vary by more than that cost, so here the two take many short turns in one process. The prompts are
those of rollout.py, cut short: with less for vLLM to compute, our share of the time can only look larger.
"""

import argparse
import statistics
import time
from pathlib import Path

from contenders import Run, vllm, vllm_backend
from workloads import SAMPLES, Prompts, Workload, rollout

PROMPT_TOKENS = 32
ANSWER_TOKENS = 16


def seconds_for(run: Run, prompts: Prompts) -> float:
    started = time.perf_counter()
    run(Workload(prompts, [ANSWER_TOKENS] * len(prompts), SAMPLES))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", type=Path, default=Path(__file__).with_name("problems.jsonl"))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()

    prompts = [prompt[-PROMPT_TOKENS:] for prompt in rollout(arguments.model, arguments.dataset).prompts]
    direct, ours = (load(arguments.model, arguments.device, arguments.dtype) for load in (vllm, vllm_backend))
    costs = []
    for turn in range(arguments.rounds + 1):
        order = (direct, ours) if turn % 2 else (ours, direct)
        seconds = {run: seconds_for(run, prompts) for run in order}
        if turn:  # the first warms up
            costs.append(seconds[ours] / seconds[direct] - 1)
    margin = 2 * statistics.stdev(costs) / len(costs) ** 0.5
    print(f"The vllm backend adds {statistics.mean(costs):+.1%} to vLLM's time, ± {margin:.1%} (2 standard errors)")


if __name__ == "__main__":
    main()
