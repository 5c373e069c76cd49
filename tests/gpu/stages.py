"""Runs each stage in a process of its own, so that one that hangs or breaks the CUDA context does not stop the rest."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIME_LIMIT = 570  # seconds
_GRACE = 5  # seconds, for a late stage to print its threads' stacks
_VARIABLES = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "OMP_WAIT_POLICY": "passive",
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONUNBUFFERED": "1",
}
# It overrides all of torch's switches. By default cuDNN rounds float32 to 10 bits, which the 1e-4 checks notice.
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0"}


@dataclass(frozen=True)
class Stage:
    name: str
    arguments: list[str]  # of Python
    weight: float = 270  # its share of the time
    alone: bool = False
    allows_tf32: bool = False


def _pytest(*arguments):
    plugins = ["-p", "no:cacheprovider", "-p", "tests.gpu.monitor"]
    return ["-m", "pytest", "--verbose", "--capture=no", "--tb=short", "--no-summary", *plugins, *arguments]


_IMAGES, _TARGET = "tests/conformance/test_images.py", "--target=tests.gpu.target"
STAGES = [
    Stage("fast-path", _pytest("tests/gpu/test_fast_path.py", "tests/gpu/test_fusions.py")),
    Stage("bfloat16", _pytest("tests/gpu/test_bfloat16.py")),
    Stage("graphs", _pytest("tests/gpu/test_graphs.py", "tests/gpu/test_overlap.py")),
    Stage("trainer", _pytest("tests/gpu/test_trainer.py"), allows_tf32=True),
    Stage("lora", _pytest("tests/gpu/test_lora.py")),
    Stage("deterministic", _pytest("tests/gpu/test_determinism.py")),
    Stage("conformance", _pytest("tests/conformance", f"--ignore={_IMAGES}", _TARGET)),
    Stage("images", _pytest(_IMAGES, _TARGET)),
    Stage("latency", _pytest("tests/gpu/test_latency.py"), weight=180, alone=True),
    Stage("throughput", _pytest("tests/gpu/test_throughput.py"), weight=150, alone=True),
    Stage("option-speed", _pytest("tests/gpu/test_option_speed.py"), weight=100, alone=True),
]


class Report:
    """`results.jsonl` has a line for the machine and one for each stage that has ended. `log.txt` has their output."""

    def __init__(self, folder, machine):
        self.folder = folder
        self.failed = []
        self._results, self._log, self._lock = folder / "results.jsonl", folder / "log.txt", threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        self._results.write_text(json.dumps(machine) + "\n")
        self._log.write_text("")
        print(_in_words(machine), flush=True)

    def add(self, result, log):
        heading = f"== {result['stage']}, {result['seconds']} s: {'FAILED' if result['problems'] else 'passed'}"
        with self._lock, self._results.open("a") as results, self._log.open("ab") as logs:
            self.failed += [result["stage"]] if result["problems"] else []
            print(json.dumps(result), file=results)
            logs.write(f"{heading}\n".encode() + log + b"\n")
            print(heading, *result["problems"], *map(_in_words, result["measurements"]), sep="\n   ", flush=True)


def _in_words(fields):
    return ", ".join(f"{name}: {value}" for name, value in fields.items())


def run(stages, device, report, end, jobs):
    """Up to `jobs` stages run at once. Each such group gets its share of the time that is left until `end`."""
    together = [stage for stage in stages if not stage.alone]
    groups = [together[first : first + jobs] for first in range(0, len(together), jobs)]
    groups += [[stage] for stage in stages if stage.alone]
    weights = [max(stage.weight for stage in group) for group in groups]
    for index, group in enumerate(groups):
        seconds = (end - time.monotonic()) * weights[index] / sum(weights[index:])
        threads = str(max(os.cpu_count() // len(group), 1))
        variables = os.environ | _VARIABLES | {"SWIFTLITE_TEST_DEVICE": device, "OMP_NUM_THREADS": threads}
        variables |= {"TRITON_INTERPRET": "1"} if device == "cpu" else {}
        with ThreadPoolExecutor(len(group)) as pool:
            for running in [pool.submit(_run_stage, stage, variables, seconds, report) for stage in group]:
                running.result()


def _run_stage(stage, variables, seconds, report):
    started = time.monotonic()
    with tempfile.NamedTemporaryFile() as log, tempfile.NamedTemporaryFile() as records:
        variables = {name: value for name, value in variables.items() if name not in _NO_TF32}
        variables |= {"SWIFTLITE_TEST_RECORDS": records.name} | ({} if stage.allows_tf32 else _NO_TF32)
        command = [sys.executable, *stage.arguments]
        process = subprocess.Popen(command, cwd=ROOT, env=variables, stdout=log, stderr=subprocess.STDOUT)
        problems = _wait(process, seconds)
        result = {"stage": stage.name, "seconds": round(time.monotonic() - started), "problems": problems}
        result |= {"counts": {}, "measurements": []}
        for line in records.read().split(b"\n")[:-1]:  # a crash may have cut the last line short
            kind, value = json.loads(line)
            result[kind] = value if kind == "counts" else [*result[kind], value]
        result["problems"] = result["problems"] or unused_paths(result["counts"])
        report.add(result, Path(log.name).read_bytes())


def _wait(process, seconds):
    """What went wrong with the process, if anything did."""
    try:
        return [f"it exited with code {process.returncode}"] if process.wait(seconds) else []
    except subprocess.TimeoutExpired:
        process.terminate()
    try:
        process.wait(_GRACE)
    except subprocess.TimeoutExpired:
        process.kill()  # with no wait, since a process that is stuck in the driver may never end
    return [f"it was stopped at its deadline of {seconds:.0f} s"]


def unused_paths(counts):
    """Right answers prove nothing about the fast path if they came another way."""
    problems = []
    if not counts.get("graph_replays"):
        problems.append("no graph was replayed")
    if not counts.get("attention_launches"):
        problems.append("the attention kernel never ran")
    return problems
