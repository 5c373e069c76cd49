"""What `draft_model` gains and what `deterministic=True` costs, at temperature 1.

    python benchmarks/options.py --model HuggingFaceTB/SmolLM2-360M-Instruct --options draft
    python benchmarks/options.py --options deterministic --cases rollout

A plain engine and one with the option take turns on each workload, with the same seeds. Prefill is timed,
and loading and a warm-up are not.
"""

import argparse
import contextlib
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import workloads
from contenders import responses_to
from transformers import AutoModelForCausalLM
from workloads import Workload

from swiftlite import InferEngine, load_engine

OPTIONS: dict[str, dict[str, Any]] = {
    "draft": {"draft_model": "self"},
    "deterministic": {"deterministic": True},
    "both": {"draft_model": "self", "deterministic": True},
}
CASES: dict[str, Callable[[str], Workload]] = {
    "one stream": lambda model: workloads.one_stream(),
    "long tail": lambda model: workloads.long_tail(model, workloads.PROBLEMS),
    "rollout": lambda model: workloads.rollout(model, workloads.PROBLEMS),
}


def run(engine: InferEngine, workload: Workload, seed: int) -> tuple[float, list[list[int]]]:
    """Tokens a second, and the answers."""
    engine.flush_cache()
    started = time.perf_counter()
    responses = responses_to(engine, workload, first_seed=1000 * seed)
    seconds = time.perf_counter() - started
    answers = [[*choice.token_ids] for response in responses for choice in response.choices]
    if (tokens := sum(map(len, answers))) != workload.tokens:
        raise SystemExit(f"the engine wrote {tokens} tokens of {workload.tokens}")
    return tokens / seconds, answers


def compare(case: str, workload: Workload, plain: InferEngine, other: InferEngine, rounds: int) -> None:
    before, ratios, same, rates = other.stats(), [], 0, []
    for turn in range(rounds):
        results = {engine: run(engine, workload, turn) for engine in [plain, other][:: -1 if turn % 2 else 1]}
        (plain_rate, expected), (rate, answers) = results[plain], results[other]
        ratios.append(rate / plain_rate)
        rates.append(f"{rate:.1f} against {plain_rate:.1f}")
        same += sum(ours == theirs for ours, theirs in zip(answers, expected, strict=True))
    after = other.stats()
    drafted, accepted = after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens
    print(f"  {case}: {statistics.median(ratios):.2f}x, from tokens/s of {', '.join(rates)}")
    print(f"    {same} of {rounds * len(answers)} answers are the same", end="")
    print(f", and {accepted / drafted:.1%} of {drafted} drafted tokens were accepted" if drafted else "", flush=True)


@contextlib.contextmanager
def warmed_up(model: Any, is_shared: bool, **options: Any) -> Iterator[InferEngine]:
    with load_engine(model, share_weights=is_shared, kv_cache_bytes=2 << 30, **options) as engine:
        for lengths in ([48], [5], [3], [*range(12, 84, 12)]):  # which captures the graphs
            run(engine, Workload([workloads.random_ids(16, seed=0)] * len(lengths), lengths), seed=0)
        yield engine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--options", nargs="+", choices=OPTIONS, default=["draft"])
    parser.add_argument("--draft-model", default="self")
    parser.add_argument("--shared", action="store_true", help="the engines share the model's tensors")
    parser.add_argument("--cases", metavar="REGEX", default="", help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=1, help="the median counts")
    parser.add_argument("--shorten", metavar="FACTOR", type=int, default=1, help="divides the answers' lengths")
    arguments = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=arguments.dtype).to(arguments.device)
    with warmed_up(model, arguments.shared) as plain:
        for name in arguments.options:
            options = OPTIONS[name] | ({"draft_model": arguments.draft_model} if "draft_model" in OPTIONS[name] else {})
            with warmed_up(model, arguments.shared, **options) as other:
                print(options)
                for case, make in CASES.items():
                    if re.search(arguments.cases, case):
                        compare(
                            case, make(arguments.model).shortened(arguments.shorten), plain, other, arguments.rounds
                        )


if __name__ == "__main__":
    main()
