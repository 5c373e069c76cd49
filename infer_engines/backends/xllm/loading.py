"""The caller's side of loading. xLLM takes over signal handlers and aborts on errors, so only a child imports it."""

import re
from dataclasses import replace
from typing import Any

from torch import nn

from infer_engines import checks
from infer_engines.backends.base import Backend, ModelRequest
from infer_engines.backends.xllm import starting
from infer_engines.backends.xllm.releases import RELEASES
from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.executors.child_process import in_child
from infer_engines.models.loading import language_model
from infer_engines.weights.sources import failing_on_all_ranks

__all__ = ["RELEASES", "load", "probe"]

_MAX_DEVICES = 64


def load(request: ModelRequest, *, devices: object = None, **options: Any) -> Backend:
    """`options` are `max_num_seqs` and the keywords of `xllm.LLM`."""
    with failing_on_all_ranks(request.model):
        RELEASES.require()
        options["devices"] = _devices(devices, request)
        if "draft_model" in options or "draft_devices" in options:
            options["draft_devices"] = _spelt("draft_devices", options.get("draft_devices", options["devices"]))
    # xLLM drives the NPUs itself, and the child's Python only writes files.
    return in_child("xllm", starting.start, replace(request, device="cpu"), options)


def probe() -> str:
    RELEASES.require()
    return "text and images, with no streaming, abort, seeds or score. Its NPUs are checked when an engine starts"


def _devices(given: object, request: ModelRequest) -> str:
    device = str(request.device)
    if device != "auto" and not re.fullmatch(r"npu(:\d+)?", device):
        raise UnsupportedError(f"the xllm backend runs on Ascend NPUs, so it cannot use device={device!r}")
    if given is not None:
        devices = _spelt("devices", given)
        if ":" in device and device != devices.split(",")[0]:
            raise InvalidRequestError(f"device={device!r} is not the first of devices={devices!r}")
        return devices
    if ":" not in device and isinstance(request.model, nn.Module):
        device = str(language_model(request.model).device)
    return device if device.startswith("npu:") else "npu:0"


def _spelt(name: str, given: object) -> str:
    """As xLLM takes them, from that form or from numbers."""
    parts = given.split(",") if isinstance(given, str) else checks.sized(name, given, _MAX_DEVICES)
    names = [f"npu:{str(part).strip().removeprefix('npu:')}" for part in parts]
    if not names or len(set(names)) < len(names) or not all(re.fullmatch(r"npu:\d+", each) for each in names):
        raise checks.refusal(name, 'different NPUs, as in "npu:0,npu:1" or [0, 1]', given)
    return ",".join(names)
