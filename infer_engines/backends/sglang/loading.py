"""From the arguments of `load_engine` to a running SGLang."""

import logging
import os
from pathlib import Path
from typing import Any

from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.backends.external import limits
from infer_engines.backends.external.checkpoint import open_checkpoint
from infer_engines.backends.external.releases import Releases
from infer_engines.backends.sglang.backend import SglangBackend
from infer_engines.backends.sglang.driver import Driver
from infer_engines.backends.sglang.options import checked, server_arguments
from infer_engines.devices import resolve_device
from infer_engines.executors.child_process import in_child
from infer_engines.weights.sources import failing_on_all_ranks

__all__ = ["RELEASES", "load", "probe"]

RELEASES = Releases("sglang", (">=1.0.1,<1.1",))


def load(request: ModelRequest, **options: Any) -> Backend:
    """SGLang kills every child of the process that shuts it down, and that process too when it crashes."""
    with failing_on_all_ranks(request.model):
        options = checked(options)
        RELEASES.require()
    return in_child("sglang", _load_here, request, options)


def probe() -> str:
    """What the installed release can do here."""
    RELEASES.require()
    device = resolve_device("auto").type
    return f"on {device}: streaming, abort, seeds, score, weight updates{', sleep' if device == 'cuda' else ''}"


def _load_here(request: ModelRequest, **options: Any) -> SglangBackend:
    with open_checkpoint(request, "sglang") as checkpoint:
        limits.check_dynamic_rope(checkpoint, "sglang")
        limits.check_fixed_rope(checkpoint, "sglang")
        arguments, scratch = server_arguments(checkpoint, request, options), Path(checkpoint.scratch.name)
        os.environ.update(_variables(checkpoint.device.type, scratch))
        with RELEASES.importing():
            import sglang.srt.entrypoints.engine  # noqa: F401
        logging.getLogger("swiftlite").setLevel(logging.WARNING)  # SGLang sets the root logger to errors only
        driver = Driver(arguments, checkpoint.info, scratch / "last-error")
        try:
            return SglangBackend(checkpoint, driver)
        except BaseException:
            driver.close()
            raise


def _variables(device_type: str, scratch: Path) -> dict[str, str]:
    """Its ranks are all on this machine, so none need listen beyond it or look for its public address."""
    local = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    return local | {
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": (scratch / "rendezvous").as_uri(),
        "SGLANG_USE_CPU_ENGINE": str(int(device_type == "cpu")),
        "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",  # for the spare positions, which no token reaches
    }
