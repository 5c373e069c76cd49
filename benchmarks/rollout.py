"""The native engine's speed beside transformers, vLLM, llama.cpp, an earlier revision and the machine's limit.

Prefill is timed and loading is not. Each measurement has a process of its own, so that its peak memory is its own.
"""

import argparse
import re
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import llama_cpp_server
import psutil
import revisions
import torch
import transformers
import workloads
from contenders import CONTENDERS, Contender, running
from processes import apart
from workloads import Workload

import swiftlite

CASES: dict[str, Callable[[str, Path], Workload]] = {
    "rollout": workloads.rollout,
    "long tail": workloads.long_tail,
    "one stream": lambda *_: workloads.one_stream(),
    "unrelated prompts": lambda *_: workloads.unrelated(),
}
# `generate` cannot batch answers of different lengths, and with one prompt its two set-ups are the same.
LEFT_OUT = {"long tail": "generate,|LoRA|False", "one stream": "padded|shared", "unrelated prompts": "generate,|shared"}
PEERS = ("generate", "generate_batch", "vLLM", "llama.cpp")
COMPARED_WITH_REVISION = ("native", "native, shared tensors")

transformers.logging.disable_progress_bar()  # in each process

Runs = dict[str, list[tuple[float, float]]]  # what `measure` gave in each round


def measure(
    name: str, load: Callable[[], Contender], source: Path, device: str, workload: Workload
) -> tuple[float, float]:
    """Tokens a second, and the peak resident memory in GB."""
    if not Path(swiftlite.__file__).is_relative_to(source):
        raise SystemExit(f"{name} would run {swiftlite.__file__}, which is not in {source}")
    with running(load()) as run:
        # A GPU compiles kernels and captures graphs for each shape at its first use.
        run(Workload([workloads.random_ids(16, seed=-1000)], [2], workload.samples) if device == "cpu" else workload)
        started = time.perf_counter()
        tokens = run(workload)
        seconds = time.perf_counter() - started
        servers = psutil.Process().children() if name.startswith("llama.cpp") else []  # which keep what they take
        peak = sum(server.memory_info().rss for server in servers) / 1e9 or peak_gb()
    if tokens != workload.tokens:
        raise SystemExit(f"{name} wrote {tokens} tokens of {workload.tokens}")
    return tokens / seconds, peak


def peak_gb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def is_wanted(name: str, case: str, arguments: argparse.Namespace) -> bool:
    unavailable = {"vLLM": not find_spec("vllm"), "generate_batch": not arguments.device.startswith("cuda")}
    patterns = filter(None, [LEFT_OUT.get(case), arguments.skip])
    return not unavailable.get(name) and not any(re.search(pattern, name) for pattern in patterns)


def contenders_for(
    workload: Workload, arguments: argparse.Namespace
) -> dict[str, tuple[Callable[[], Contender], Path]]:
    """How each loads, and the checkout from which it imports swiftlite."""
    model, dtype = arguments.model, arguments.dtype
    loads = {name: partial(load, model, arguments.device, dtype) for name, load in CONTENDERS.items()}
    for name, server in arguments.llama_servers.items():
        loads[name] = partial(llama_cpp_server.contender, server, workload)
    found = {name: (load, revisions.ROOT) for name, load in loads.items()}
    for name in COMPARED_WITH_REVISION if arguments.against else ():
        found[f"{name} at {arguments.against}"] = loads[name], arguments.checkout
    return found


def compare(case: str, workload: Workload, arguments: argparse.Namespace) -> None:
    import limit  # here, since another revision's processes import this file too, and lack what that one needs

    found = contenders_for(workload, arguments)
    names = [name for name in found if is_wanted(name, case, arguments)]
    runs: Runs = defaultdict(list)
    before = apart(limit.Machine.measure, arguments.device, arguments.dtype)
    for turn in range(arguments.rounds):
        for name in reversed(names) if turn % 2 else names:
            load, source = found[name]
            with revisions.inherited(source):
                runs[name].append(apart(measure, name, load, source, arguments.device, workload))
    after = apart(limit.Machine.measure, arguments.device, arguments.dtype)
    machine = limit.Machine(max(before.flops, after.flops), max(before.bytes, after.bytes))
    steps = [*limit.Model(transformers.AutoConfig.from_pretrained(arguments.model), arguments.dtype).steps(workload)]
    limits = {
        "roofline": workload.tokens / limit.roofline_seconds(machine, steps),
        "step limit": workload.tokens / limit.stepwise_seconds(machine, steps),
    }
    print(f"\n{case}: {sum(map(len, {*map(tuple, workload.prompts)}))} tokens in, {workload.tokens} out")
    bounds = " and ".join(f"the {name} is {rate:.0f} tokens/s" for name, rate in limits.items())
    print(f"At {machine.flops / 1e9:.0f} GFLOP/s and {machine.bytes / 1e9:.0f} GB/s, {bounds}")
    print_table(runs, limits, arguments.against)


def print_table(runs: Runs, limits: dict[str, float], revision: str | None) -> None:
    rates = {name: statistics.median(rate for rate, _ in rounds) for name, rounds in runs.items()}
    best = {peer: max((rates[name] for name in rates if name.split(",")[0] == peer), default=0) for peer in PEERS}
    rows = {}
    for name, rate in rates.items():
        peers = best | {revision: rates.get(f"{name} at {revision}")} if name.startswith("native") else {}
        rows[name] = {
            "tokens/s": f"{rate:.1f}",
            **{f"of {limit}": f"{rate / most:.0%}" for limit, most in limits.items()},
            "peak GB": f"{max(peak for _, peak in runs[name]):.2f}",
            **{f"vs {peer}": f"{rate / theirs:.2f}x" for peer, theirs in peers.items() if theirs},
        }
    columns = {column: len(column) + 2 for row in rows.values() for column in row}
    print(f"{'':36}", *(column.rjust(width) for column, width in columns.items()), "  each round", sep="")
    for name, row in rows.items():
        cells = "".join(row.get(column, "").rjust(width) for column, width in columns.items())
        print(f"{name:36}{cells}  {', '.join(f'{rate:.1f}' for rate, _ in runs[name])}", flush=True)
    for name, rate in rates.items():
        if (plain := name.removesuffix(", LoRA")) != name and plain in rates:
            print(f"With a LoRA, {plain!r} keeps {rate / rates[plain]:.0%} of its rate")


def checked_llama_servers(arguments: argparse.Namespace, gguf: Path) -> dict[str, llama_cpp_server.Server]:
    """By their names in the table, once the GGUF is written and each has given the right tokens."""
    model, dtype = arguments.model, arguments.dtype
    servers = {
        name: llama_cpp_server.Server(arguments.llama_server, options, gguf, dtype)
        for set_up, options in llama_cpp_server.SET_UPS.items()
        if arguments.llama_server and is_wanted(name := f"llama.cpp, {set_up}", "", arguments)
    }
    if not servers:
        return {}
    if transformers.AutoConfig.from_pretrained(model).model_type not in llama_cpp_server.MODEL_TYPES:
        print(f"llama.cpp is left out, as a GGUF is written only for {' and '.join(llama_cpp_server.MODEL_TYPES)}")
        return {}
    apart(llama_cpp_server.write_gguf, model, dtype, gguf)
    prompt = workloads.rollout(model, arguments.dataset).prompts[0]
    for name, server in servers.items():
        print(f"{name}: {apart(llama_cpp_server.check_greedy, server, model, prompt)}")
    return servers


def compare_on_model(arguments: argparse.Namespace) -> None:
    print(f"{arguments.model} in {arguments.dtype} on {arguments.device}, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        arguments.checkout = arguments.against and revisions.export(arguments.against, Path(folder, "revision"))
        if arguments.model in workloads.RANDOM_MODELS:
            apart(workloads.save_random_model, folder, arguments.model)
            arguments.model = folder
        arguments.llama_servers = checked_llama_servers(arguments, Path(folder, "model.gguf"))
        for case, make in CASES.items():
            if re.search(arguments.cases, case):
                compare(case, make(arguments.model, arguments.dataset).shortened(arguments.shorten), arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    random_models = ", ".join(workloads.RANDOM_MODELS)
    parser.add_argument("--model", nargs="+", default=[workloads.MODEL], help=f"{random_models} need no download")
    parser.add_argument("--dataset", type=Path, default=workloads.PROBLEMS, help="JSONL like GSM8K's")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--rounds", type=int, default=1, help="the median counts")
    parser.add_argument("--cases", metavar="REGEX", default="", help=", ".join(CASES))
    parser.add_argument("--skip", metavar="REGEX", help="leave out the contenders whose names match")
    parser.add_argument("--against", metavar="REVISION", help="also measure the native engine of this git revision")
    parser.add_argument("--llama-server", metavar="PROGRAM", help="also measure llama.cpp, through this server")
    parser.add_argument("--shorten", metavar="FACTOR", type=int, default=1, help="divides the answers' lengths")
    arguments = parser.parse_args()
    if min(arguments.rounds, arguments.shorten) < 1:
        parser.error("--rounds and --shorten must be at least 1")
    if program := arguments.llama_server:
        if not shutil.which(program):
            parser.error(f"there is no program {program}")
        if arguments.device != "cpu" or not find_spec("gguf"):
            parser.error("--llama-server needs --device cpu, and `pip install gguf`")
    for model in arguments.model:
        compare_on_model(argparse.Namespace(**vars(arguments) | {"model": model}))


if __name__ == "__main__":
    main()
