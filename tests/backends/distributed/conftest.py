"""Two gloo processes on loopback, started by torchrun."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.backends.environments import ROOT
from tests.support.engines import PATIENCE


@contextlib.contextmanager
def two_ranks(*arguments):
    """Gives torchrun's process, whose input the ranks share, and a function that reads what they have printed."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--standalone", "--local-addr=127.0.0.1"]  # it takes a free port itself, so no other can come between
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    with (
        tempfile.NamedTemporaryFile("a") as log,
        subprocess.Popen(
            [*launcher, *map(str, arguments)],
            cwd=ROOT,
            env=environment | {"CUDA_VISIBLE_DEVICES": ""},
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process,
    ):
        try:
            yield process, Path(log.name).read_text
        finally:
            process.terminate()  # which torchrun passes on to its workers


@pytest.fixture(scope="package")
def torchrun():
    def torchrun(*arguments):
        with two_ranks(*arguments) as (process, output):
            try:
                return process.wait(2.5 * PATIENCE), output()
            except subprocess.TimeoutExpired:
                pytest.fail(f"a rank hung:\n{output()}")

    return torchrun
