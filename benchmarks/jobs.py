"""What `swift infer` costs: its start, its rate beside the bare engine's, and its memory as the dataset grows.

Every measurement has a process of its own. Loading the model is not timed.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import apart

SWIFT = Path(sys.executable).with_name("swift")
ROWS = 200
ANSWER_TOKENS = 64
SIZES = (10_000, 100_000)
FORMATS = ("jsonl", "json", "csv", "parquet")


def run_command(*flags: object) -> tuple[float, float]:
    """Its tokens a second, by its summary, and its peak memory in MB."""
    with tempfile.TemporaryDirectory() as folder:
        command = [SWIFT, "infer", *flags, "--result_path", Path(folder, "out.jsonl")]
        with subprocess.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as job:
            printed = job.stderr.read()
            usage = os.wait4(job.pid, 0)[2]
    if not (summary := re.search(r"Wrote .* 0 failed.* (\d+) tokens in ([\d.]+) s", printed)):
        raise SystemExit(printed)
    return int(summary[1]) / float(summary[2]), usage.ru_maxrss * 1024 / 1e6


def bare_rate(model: str, dataset: str) -> float:
    from transformers.utils.logging import disable_progress_bar

    from swiftlite import InferRequest, RequestConfig, load_engine
    from swiftlite.data.dataset import Dataset

    disable_progress_bar()
    requests = [InferRequest(example.messages) for example in Dataset.open([dataset])]
    with load_engine(model) as engine:
        started = time.perf_counter()
        responses = engine.infer(requests, RequestConfig(max_tokens=ANSWER_TOKENS, temperature=0), use_tqdm=False)
        return sum(response.usage.completion_tokens for response in responses) / (time.perf_counter() - started)


def write_inputs(model: str, folder: Path) -> None:
    """A tiny random model, beside which any growth would show, and rows of about 1 kB."""
    import pandas
    import transformers

    transformers.utils.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    tiny = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **sizes))
    for part in (tiny, tokenizer):
        part.save_pretrained(folder / "model")
    for size in SIZES:
        rows = [{"question": f"What is {n} + {n}?", "answer": os.urandom(500).hex()} for n in range(size)]
        (folder / f"{size}.json").write_text(json.dumps(rows))
        table = pandas.DataFrame(rows)
        table.to_json(folder / f"{size}.jsonl", orient="records", lines=True)
        table.to_csv(folder / f"{size}.csv", index=False)
        table.to_parquet(folder / f"{size}.parquet")


def measure_start() -> None:
    def seconds() -> float:
        started = time.perf_counter()
        subprocess.run([SWIFT, "infer", "--help"], stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - started

    print(f"swift infer --help: {statistics.median(seconds() for _ in range(15)):.2f} s, the median of 15")


def measure_rate(model: str, dataset: str, rounds: int) -> None:
    flags = ["--model", model, "--val_dataset", dataset, "--max_new_tokens", ANSWER_TOKENS, "--temperature", 0]
    contenders = {
        "engine.infer": lambda: apart(bare_rate, model, dataset),
        "swift infer": lambda: run_command(*flags)[0],
    }
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in sorted(contenders, reverse=bool(turn % 2)):
            rates[name].append(contenders[name]())
    for name, found in rates.items():
        print(f"{name}: {statistics.mean(found):.1f} tokens/s ({', '.join(f'{rate:.1f}' for rate in found)})")
    print(f"The command has {sum(rates['swift infer']) / sum(rates['engine.infer']):.0%} of the bare engine's rate")


def measure_memory(model: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        apart(write_inputs, model, folder := Path(scratch))
        # A small KV cache, which the smaller job fills too.
        flags = ["--model", folder / "model", "--max_new_tokens", 1, "--native_kv_cache_bytes", 2**22]
        for suffix in FORMATS:
            peaks = {size: run_command(*flags, "--val_dataset", folder / f"{size}.{suffix}")[1] for size in SIZES}
            print(
                f"{suffix}: {', '.join(f'{peak:.0f} MB at {size:,} rows' for size, peak in peaks.items())}", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dataset", default=Path(__file__).with_name("problems.jsonl"), help="repeated if it is short")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--only", choices=["start", "rate", "memory"])
    arguments = parser.parse_args()
    if arguments.only in (None, "start"):
        measure_start()
    if arguments.only in (None, "rate"):
        measure_rate(arguments.model, f"{arguments.dataset}#{ROWS}", arguments.rounds)
    if arguments.only in (None, "memory"):
        measure_memory(arguments.model)


if __name__ == "__main__":
    main()
