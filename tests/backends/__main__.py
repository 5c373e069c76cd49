"""Runs the tests that need other libraries' engines, each suite in an environment that is built once and kept.

python -m tests.backends [SUITE ...]          all suites, or those named
python -m tests.backends SUITE -- ARGUMENT... python with those arguments, in that suite's environment
"""

import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.backends.environments import OWN, ROOT
from tests.backends.suite import all_suites

STARTUP = Path(__file__).with_name("startup")
SUITES = {suite.name: suite for suite in all_suites()}
# These go first, so that both cores end together. Those that follow vllm run while its kernels are compiled.
LONGEST = ("vllm", "executors", "gpu-rehearsal", "sglang-conformance", "sglang", "turbomind", "oldest-native")
LONGEST += ("ray-conformance", "server", "vllm-integrations", "vllm-0.7.3", "ms-swift", "xllm", "vllm-conformance")
LONGEST += ("ms-swift-training", "lmdeploy", "app", "remote", "distributed", "smolvlm", "trl", "generate", "compilers")


def turn_of(suite):
    return (*LONGEST, suite.name).index(suite.name)


def variables_of(suite):
    variables = suite.environment.build() if suite.environment else os.environ | OWN
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [variables.get("PYTHONPATH"), str(STARTUP)]))}


def passes(suite):
    variables = variables_of(suite)  # a build takes the suite's turn: as a third job it would starve the other two
    started = time.monotonic()
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *suite.arguments]
    variables["OMP_WAIT_POLICY"] = "passive"  # idle threads would spin and starve the other suite
    done = subprocess.run(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(f"== {suite.name}, {time.monotonic() - started:.0f} s\n{done.stdout}", flush=True)
    return done.returncode == 0


def main(arguments):
    names = arguments[: arguments.index("--")] if "--" in arguments else arguments
    if not set(names) <= SUITES.keys() or ("--" in arguments and len(names) != 1):
        return f"{__doc__}\nThe suites: {', '.join(SUITES)}"
    if "--" in arguments:
        return subprocess.run([sys.executable, *arguments[2:]], env=variables_of(SUITES[names[0]])).returncode
    suites = sorted((SUITES[name] for name in names or SUITES), key=turn_of)
    with ThreadPoolExecutor(2) as pool:
        runs = {suite.name: pool.submit(passes, suite) for suite in suites}
    failed = [name for name, run in runs.items() if not run.result()]
    return f"Failed: {', '.join(failed)}" if failed else 0


sys.exit(main(sys.argv[1:]))
