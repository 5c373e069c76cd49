"""Two gloo processes on loopback, started by torchrun."""

import os
import socket
import subprocess
import sys

import pytest

from tests.backends.environments import ROOT
from tests.support.engines import PATIENCE


@pytest.fixture(scope="package")
def torchrun():
    def torchrun(*arguments):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
        environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        with subprocess.Popen(
            [*launcher, f"--master-port={port}", *map(str, arguments)],
            cwd=ROOT,
            env=environment | {"CUDA_VISIBLE_DEVICES": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            try:
                output, _ = process.communicate(timeout=2.5 * PATIENCE)
            except subprocess.TimeoutExpired:
                process.terminate()  # which torchrun passes on to its workers
                pytest.fail(f"a rank hung:\n{process.communicate()[0]}")
        return process.returncode, output

    return torchrun
