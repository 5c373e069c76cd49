"""`make test-gpu`: the conformance suite, the fast path and the benchmark on a device. It needs no network.

python -m tests.gpu [DEVICE]    `cpu` shows that the run itself works
"""

import os
import subprocess
import sys

from infer_engines.devices import resolve_device
from swiftlite import BackendUnavailableError
from tests.backends.environments import QUIET, ROOT


def main(device="cuda"):
    try:
        resolve_device(device)
    except BackendUnavailableError as error:
        return str(error)
    variables = os.environ | QUIET | {"HF_HUB_OFFLINE": "1", "SWIFTLITE_TEST_DEVICE": device}
    benchmark = ["benchmarks/rollout.py", "--model", "random-qwen3-0.6b", "--device", device, "--dtype", "bfloat16"]
    runs = {
        "the fast path": ["-m", "pytest", "-q", "tests/gpu/test_fast_path.py"],
        "conformance": ["-m", "pytest", "-q", "tests/conformance", "--target=tests.gpu.target"],
        "the benchmark": [*benchmark, "--cases", "rollout", "--skip", "a prompt|False"],
    }
    failed = [name for name, run in runs.items() if subprocess.call([sys.executable, *run], cwd=ROOT, env=variables)]
    return f"Failed: {', '.join(failed)}" if failed else 0


sys.exit(main(*sys.argv[1:]))
