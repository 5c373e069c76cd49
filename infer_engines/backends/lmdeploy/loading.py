"""From the arguments of `load_engine` to a running LMDeploy."""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from infer_engines import checks
from infer_engines.backends.base import ModelRequest
from infer_engines.backends.external import limits
from infer_engines.backends.external.backend import apply_patches, starting
from infer_engines.backends.external.checkpoint import Checkpoint, open_checkpoint
from infer_engines.backends.lmdeploy import pytorch, support, turbomind
from infer_engines.backends.lmdeploy.backend import LmdeployBackend
from infer_engines.backends.lmdeploy.driver import Driver
from infer_engines.backends.lmdeploy.options import device_indices, pytorch_config, turbomind_config
from infer_engines.backends.lmdeploy.support import RELEASES
from infer_engines.backends.lmdeploy.thread import EventThread, ProcessLock
from infer_engines.devices import resolve_device
from infer_engines.errors import BackendUnavailableError, UnsupportedError
from infer_engines.protocol import Capability

ENGINES = ("pytorch", "turbomind")

_PATCHES = {
    "pytorch": (
        "lmdeploy-single-device-reload",
        "lmdeploy-own-generator",
        "lmdeploy-vision-activation",
        "lmdeploy-scoring",
    ),
    "turbomind": ("turbomind-devices-and-reload", "turbomind-repeated-reloads"),
}


def load(
    request: ModelRequest, *, engine: str | None = None, devices: object = None, **options: Any
) -> LmdeployBackend:
    """`options` are `max_num_seqs` and the fields of that engine's config."""
    with open_checkpoint(request, "lmdeploy") as checkpoint:
        engine = _default_engine() if engine is None else checks.one_of("engine", engine, ENGINES)
        _import(engine)
        support.check_config(checkpoint, engine)
        indices = device_indices(devices, checkpoint, request, options)
        device = checkpoint.device if devices is None else torch.device(checkpoint.device.type, indices[0])
        if engine == "pytorch":
            config = pytorch_config(checkpoint, request, options, indices)
            lacking = pytorch.lacking_for(checkpoint, config)
            limits.check_first_update(checkpoint, "lmdeploy", lacking.get(Capability.WEIGHT_UPDATE))
            make_driver = partial(pytorch.PytorchDriver, checkpoint, request, config, device)
            return _start(checkpoint, request, EventThread(device, ProcessLock().held), make_driver)
        config = turbomind_config(checkpoint, request, options, indices)
        lacking = turbomind.lacking_for(checkpoint, config)
        limits.check_first_update(checkpoint, "lmdeploy", lacking.get(Capability.WEIGHT_UPDATE))
        _check_remote_code(checkpoint, request)
        make_turbomind = partial(turbomind.TurbomindDriver, checkpoint, request, config, indices)
        return _start(checkpoint, request, EventThread(device), make_turbomind)


def probe() -> str:
    """What the installed release can do here."""
    RELEASES.require()
    if (device := resolve_device("auto")).type == "cpu":
        raise BackendUnavailableError(
            "the lmdeploy backend is not available: it needs an accelerator, and torch sees none"
        )
    found, errors = [], []
    for engine in ENGINES if device.type == "cuda" else ENGINES[:1]:
        try:
            _import(engine)
        except BackendUnavailableError as error:
            errors.append(error)
            continue
        lacking = turbomind.lacking() if engine == "turbomind" else {}
        optional = {"weight updates": Capability.WEIGHT_UPDATE, "sleep": Capability.SLEEP}
        features = ["streaming", "abort", "seeds", "score"]
        features += [name for name, capability in optional.items() if capability not in lacking]
        found.append(f"{engine} on {device.type}: {', '.join(features)}")
    if not found:
        raise errors[-1]
    return "; ".join(found)


def _default_engine() -> str:
    """The one that can reload in this release. It does not depend on what happens to be importable."""
    RELEASES.require()
    return "pytorch" if RELEASES.is_in(support.PYTORCH) else "turbomind"


def _import(engine: str) -> None:
    version = RELEASES.require()
    if engine == "pytorch" and not RELEASES.is_in(support.PYTORCH):
        raise BackendUnavailableError(
            f'the lmdeploy backend cannot run engine="pytorch" on lmdeploy {version}: use engine="turbomind", '
            f"or `pip install 'lmdeploy{support.PYTORCH},<0.19'`"
        )
    with RELEASES.importing(), _logging_kept():
        (pytorch if engine == "pytorch" else turbomind).import_engine()
    apply_patches(*_PATCHES[engine])


@contextlib.contextmanager
def _logging_kept() -> Iterator[None]:
    """As it is imported, LMDeploy mutes the caller's root handlers and starts logging every request to stdout."""
    is_first, levels = "lmdeploy" not in sys.modules, {handler: handler.level for handler in logging.root.handlers}
    try:
        yield
    finally:
        for handler, level in levels.items():
            handler.setLevel(level)
        if is_first:
            logging.getLogger("lmdeploy").setLevel(logging.WARNING)


def _check_remote_code(checkpoint: Checkpoint, request: ModelRequest) -> None:
    has_code = getattr(checkpoint.config, "auto_map", None)
    if has_code and not request.trust_remote_code and not RELEASES.is_in(support.ASKS_TO_TRUST_CODE):
        raise UnsupportedError(
            f"lmdeploy {RELEASES.require()} always runs a checkpoint's own code, so the lmdeploy backend needs "
            "trust_remote_code=True for this one"
        )


def _start(
    checkpoint: Checkpoint, request: ModelRequest, thread: EventThread, make_driver: Callable[[], Driver]
) -> LmdeployBackend:
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(thread.close)
        with starting("LMDeploy", SystemExit):  # it exits on a model or a setting that it cannot run
            driver = thread.call(make_driver)
        cleanup.callback(thread.call, driver.close)
        thread.call(partial(driver.check_model, checkpoint))
        if driver.max_model_len < (request.max_model_len or 2):
            raise UnsupportedError(
                f"the KV cache of the lmdeploy backend holds only {max(driver.max_model_len, 0)} tokens: "
                "lower max_model_len, or raise cache_max_entry_count"
            )
        backend = LmdeployBackend(checkpoint, driver, thread)
        cleanup.pop_all()
    return backend
