"""What replicas gain, and what a weight update costs in each set-up. Every engine here has one thread.

The two sides of each comparison are loaded together, and take turns.
"""

import argparse
import contextlib
import os
import secrets
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import workloads
from contenders import run_on
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar
from workloads import Workload

from swiftlite import InferEngine, load_engine

SYNC_ROUNDS = 7


def on_ray(arguments: argparse.Namespace, replicas: int) -> InferEngine:
    """Half a core each is only Ray's bookkeeping, so that all three fit on two."""
    options = {"max_num_seqs": arguments.max_num_seqs, "kv_cache_bytes": 1 << 30, "dtype": "float32"}
    return load_engine(arguments.model, replicas=replicas, ray_options={"num_cpus": 0.5}, **options)


def full_queue() -> Workload:
    """Unlike the rollout, it has no last long answers that leave the batches nearly empty."""
    return Workload([workloads.random_ids(64, seed) for seed in range(16)], [40] * 16, workloads.SAMPLES)


def compare_rates(
    name: str, workload: Workload, one: InferEngine, two: InferEngine, arguments: argparse.Namespace
) -> None:
    def rate(engine: InferEngine) -> float:
        started = time.perf_counter()
        return run_on(engine, workload) / (time.perf_counter() - started)

    print(f"{name}, {workload.tokens} tokens, at most {arguments.max_num_seqs} sequences on a replica")
    print("round  one replica  two replicas   ratio   (tokens/s)")
    ratios = []
    for turn in range(arguments.rounds):
        rates = {engine: rate(engine) for engine in ((two, one) if turn % 2 else (one, two))}
        ratios.append(rates[two] / rates[one])
        print(f"{turn + 1:5}{rates[one]:13.1f}{rates[two]:14.1f}{ratios[-1]:7.2f}x", flush=True)
    print(f"Two replicas give {statistics.median(ratios):.2f}x one.\n")


@contextlib.contextmanager
def server(model: str) -> Iterator[Callable[..., InferEngine]]:
    key = secrets.token_hex(16)
    command = [Path(sys.executable).with_name("swift"), "deploy", "--model", model, "--port", "0"]
    with subprocess.Popen(
        [*command, "--torch_dtype", "float32", "--native_kv_cache_bytes", str(1 << 29)],
        env=os.environ | {"SWIFTLITE_ADMIN_KEY": key, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            yield lambda **options: load_engine(url, "remote", admin_key=key, **options)
        finally:
            process.terminate()


def compare_syncs(replicated: dict[str, InferEngine], arguments: argparse.Namespace) -> None:
    model, base = (AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32") for _ in range(2))
    policy = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    with contextlib.ExitStack() as exits:
        connect = exits.enter_context(server(arguments.model))
        engines = {
            "colocated, a private copy": load_engine(model, share_weights=False, kv_cache_bytes=1 << 29),
            "server, http": connect(),
            "server, gloo": connect(transport="gloo"),
        }
        engines = {name: exits.enter_context(engine) for name, engine in engines.items()} | replicated
        reports = {name: ([], []) for name in engines}
        for _ in range(SYNC_ROUNDS):
            for name, engine in engines.items():
                reports[name][0].append(engine.update_weights(model))
                reports[name][1].append(engine.update_weights(policy, adapter="policy"))
    print(f"{'':28}{'whole model':>20}{'LoRA adapter':>20}")
    for name, kinds in reports.items():
        cells = [(kind[0].bytes / 1e6, 1000 * statistics.median(each.seconds for each in kind)) for kind in kinds]
        print(f"{name:28}" + "".join(f"{size:8.1f} MB{ms:6.0f} ms" for size, ms in cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="of the rates; the median counts")
    parser.add_argument("--max_num_seqs", type=int, default=32, help="of a replica")
    arguments = parser.parse_args()
    disable_progress_bar()
    with on_ray(arguments, 1) as one, on_ray(arguments, 2) as two:
        if arguments.rounds:
            compare_rates("A full queue", full_queue(), one, two, arguments)
            compare_rates("The rollout", workloads.rollout(arguments.model, workloads.PROBLEMS), one, two, arguments)
        compare_syncs({"Ray, one replica": one, "Ray, two replicas": two}, arguments)


if __name__ == "__main__":
    main()
