"""What replicas gain, and what a weight update costs in each set-up. Every engine here has one thread.

The sides of each comparison are loaded together, and take turns. With `--rounds 0` only updates are measured.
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

import torch
import workloads
from contenders import run_on
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar
from workloads import Workload

from infer_engines import devices
from swiftlite import InferEngine, load_engine

SYNC_ROUNDS = 7
COLOCATED = "colocated, a private copy"


def on_ray(arguments: argparse.Namespace, replicas: int, **options: object) -> InferEngine:
    """Half a core each is only Ray's bookkeeping, so that all three fit on two."""
    options |= {"max_num_seqs": arguments.max_num_seqs, "kv_cache_bytes": 1 << 30, "dtype": "float32"}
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
def server(model: str) -> Iterator[tuple[Callable[..., InferEngine], int]]:
    """Yields what loads a client of it, and its process id."""
    key = secrets.token_hex(16)
    command = [Path(sys.executable).with_name("swift"), "deploy", "--model", model, "--port", "0"]
    with subprocess.Popen(
        [
            *command,
            "--torch_dtype",
            "float32",
            "--native_kv_cache_bytes",
            str(1 << 29),
            "--native_pack_weights",
            "false",
        ],
        env=os.environ | {"SWIFTLITE_ADMIN_KEY": key, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            url = process.stdout.readline().split()[-1]
            yield lambda **options: load_engine(url, "remote", admin_key=key, **options), process.pid
        finally:
            process.terminate()


def peak_mb(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def peak_growth(engine: InferEngine, model: torch.nn.Module, pids: list[int]) -> list[float]:
    """In MB, for each process, over the engine's first two updates. Memory that two share counts for both."""
    devices.empty_cache(torch.device("cpu"))
    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # the peak starts again from what it holds now
    before = [*map(peak_mb, pids)]
    for _ in range(2):
        engine.update_weights(model)
    return [peak_mb(pid) - held for pid, held in zip(pids, before, strict=True)]


def compare_syncs(arguments: argparse.Namespace) -> None:
    """No engine packs its weights. Each would decide that by a timing of its own, and repack at every update."""
    model, base = (AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32") for _ in range(2))
    policy = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False))
    with contextlib.ExitStack() as exits:
        connect, server_pid = exits.enter_context(server(arguments.model))
        clients = {
            "server": connect(),
            "server, as if afar, by http": connect(shared_memory=False),
            "server, as if afar, by gloo": connect(shared_memory=False, transport="gloo"),
        }
        replicated = {
            name: exits.enter_context(on_ray(arguments, count, pack_weights=False))
            for name, count in (("Ray, one replica", 1), ("Ray, two replicas", 2))
        }
        engines = {COLOCATED: load_engine(model, share_weights=False, pack_weights=False, kv_cache_bytes=1 << 29)}
        engines = {name: exits.enter_context(engine) for name, engine in (engines | clients).items()} | replicated
        pids = {COLOCATED: []} | {name: [server_pid] for name in clients}
        for name, engine in replicated.items():
            pids[name] = engine.core.backend._group.on_all(lambda _: os.getpid())
        growth = {name: peak_growth(engine, model, [os.getpid(), *pids[name]]) for name, engine in engines.items()}
        reports = {name: ([], []) for name in engines}
        for _ in range(SYNC_ROUNDS):
            for name, engine in engines.items():
                reports[name][0].append(engine.update_weights(model))
                reports[name][1].append(engine.update_weights(policy, adapter="policy"))

    whole, adapter = (kind[0].bytes / 1e6 for kind in reports[COLOCATED])
    print(f"The model has {whole:.0f} MB, and the LoRA adapter {adapter:.1f} MB.")
    print("With replicas, the trainer's growth includes the copy of the model that restores a dead one.\n")
    print(f"{'':30}{'model, ms':>10}{'vs colocated':>14}{'adapter, ms':>13}   peak growth, MB: trainer, each engine")
    ms = {name: [1000 * statistics.median(each.seconds for each in kind) for kind in reports[name]] for name in engines}
    for name, (model_ms, adapter_ms) in ms.items():
        times = f"{model_ms:10.0f}{model_ms / ms[COLOCATED][0]:13.2f}x{adapter_ms:13.0f}"
        print(f"{name:30}{times}   " + "".join(f"{each:8.0f}" for each in growth[name]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=workloads.MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="of the rates; the median counts")
    parser.add_argument("--max_num_seqs", type=int, default=32, help="of a replica")
    arguments = parser.parse_args()
    disable_progress_bar()
    torch.set_num_threads(1)
    if arguments.rounds:
        with on_ray(arguments, 1) as one, on_ray(arguments, 2) as two:
            compare_rates("A full queue", full_queue(), one, two, arguments)
            compare_rates("The rollout", workloads.rollout(arguments.model, workloads.PROBLEMS), one, two, arguments)
    compare_syncs(arguments)


if __name__ == "__main__":
    main()
