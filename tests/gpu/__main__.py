"""Checks the native engine on a GPU and measures its speed. It needs no install and no network."""

import argparse
import os
import platform
import sys
import tempfile
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from tests.gpu import stages


def parse_arguments():
    names = [stage.name for stage in stages.STAGES]
    parser = argparse.ArgumentParser("python3 -m tests.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu rehearses at small sizes")
    parser.add_argument("--output", type=Path, help="the folder for the results and the log, by default a new one")
    parser.add_argument("--stages", nargs="+", default=names, choices=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--time-limit", type=float, default=stages.TIME_LIMIT, metavar="SECONDS", help="for them all")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    end = time.monotonic() + arguments.time_limit

    from infer_engines import devices  # importing torch counts against the limit
    from swiftlite import BackendUnavailableError

    try:
        device = devices.resolve_device(arguments.device)
    except BackendUnavailableError as error:
        return str(error)
    machine = {"device": devices.describe(str(device)), "python": platform.python_version()}
    machine |= {name: version(name) for name in ("torch", "transformers", "triton", "peft") if find_spec(name)}
    report = stages.Report(arguments.output or Path(tempfile.mkdtemp(prefix="swiftlite-gpu-")), machine)

    chosen = [stage for stage in stages.STAGES if stage.name in arguments.stages]
    stages.run(chosen, arguments.device, report, end, jobs=max(os.cpu_count() // 2, 1))
    print(f"The results and the log are in {report.folder}")
    return f"Failed: {', '.join(report.failed)}" if report.failed else 0


sys.exit(main())
