"""The Python of the last vLLM with the first model runner, over the CPU kernels of the release that is installed."""

import atexit
import importlib.util
import sys
import tempfile
from pathlib import Path

import torch

from tests.backends.environments import wheel_source

VERSION = "0.33.0"


def _install():
    assert "vllm" not in sys.modules, "this folder needs a process of its own"
    torch.ops.load_library(Path(importlib.util.find_spec("vllm").origin).with_name("_C.abi3.so"))
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    metadata = Path(folder.name, f"vllm-{VERSION}.dist-info", "METADATA")
    metadata.parent.mkdir()
    metadata.write_text(f"Name: vllm\nVersion: {VERSION}\n")
    sys.path[:0] = [folder.name, str(wheel_source("vllm", VERSION))]


_install()

from tests.backends.vllm.conftest import start  # noqa: E402, F401
