"""Programs that run in a fresh interpreter."""

import subprocess
import sys
from pathlib import Path

from tests.support.engines import PATIENCE

SWIFT = Path(sys.executable).with_name("swift")


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, timeout=2 * PATIENCE
    )


def exit_with_an_engine_at_work(checkpoint, backend):
    code = """
import sys, swiftlite
engine = swiftlite.load_engine(*sys.argv[1:])
stream = engine.stream("Hi", swiftlite.RequestConfig(ignore_eos=True))
next(stream)
"""
    return python(code, checkpoint, backend)
