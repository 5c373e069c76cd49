"""Puts our engine into the ms-swift of this process."""

import json
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from infer_engines.errors import UnsupportedError
from infer_engines.logs import logger
from infer_engines.patching import patches
from swiftlite.integrations.ms_swift.settings import RolloutSettings, check_arguments

PLUGIN = Path(__file__).resolve().parent / "plugin" / "swiftlite_plugin.py"


def install() -> None:
    """From now on `rlhf` and `sample` generate with swiftlite, and ms-swift's other commands are as they were."""
    version, supported = patches.patch.installed_version("ms-swift"), patches.ms_swift.VERSIONS
    if version is None or not patches.patch.in_range(version, supported):
        raise UnsupportedError(f"swiftlite plugs into ms-swift{supported}, and this Python has {version or 'none'}")
    if not patches.patch.in_range(version, tested := patches.ms_swift.TESTED_VERSIONS):
        logger.warning(
            f"swiftlite was tested with ms-swift{tested}, and this is {version}. Check the rollouts with "
            "--log_rollout_offpolicy_metrics true."
        )
    patches.ms_swift.hooks.on_arguments = _on_arguments
    patches.apply("ms-swift-arguments")


def _on_arguments(arguments: Any) -> None:
    _take_out_plugin(arguments)
    _keep_keys_out_of_output()
    trains = hasattr(arguments, "rlhf_type")
    if not (trains or hasattr(arguments, "sampler_engine")):
        return
    check_arguments(vars(arguments))
    settings = RolloutSettings.read()
    if trains:
        from swiftlite.integrations.ms_swift.training import TrainerEngine

        patches.ms_swift.hooks.trainer_engine = partial(TrainerEngine, settings)
        patches.apply("ms-swift-rollout-engine")
    else:
        from swiftlite.integrations.ms_swift.sampling import SamplerEngine

        patches.ms_swift.hooks.sampler_engine = partial(SamplerEngine, settings)
        patches.apply("ms-swift-sampler-engine")


def _take_out_plugin(arguments: Any) -> None:
    """Or a checkpoint's args.json would name this file, and then load only where the file is."""
    for name in ("external_plugins", "custom_register_path"):  # ms-swift has appended the second to the first
        setattr(arguments, name, [path for path in getattr(arguments, name) if _resolved(path) != PLUGIN])
    if arguments.external_plugins == arguments.custom_register_path and arguments.ckpt_dir and arguments.load_args:
        # ms-swift loads a checkpoint's plugins only where --external_plugins names none, not even ours.
        saved = json.loads(Path(arguments.ckpt_dir, "args.json").read_bytes())
        arguments.external_plugins = saved.get("external_plugins") or []
        arguments._import_external_plugins()  # noqa: SLF001


def _resolved(path: str) -> Path:
    return Path(path).expanduser().resolve()


def _keep_keys_out_of_output() -> None:
    """ms-swift copies the file of arguments that this variable names into `--output_dir`."""
    if (file := os.environ.get("SWIFT_CONFIG_FILE")) and re.search(rb"(api|admin)_key", Path(file).read_bytes()):
        del os.environ["SWIFT_CONFIG_FILE"]
        logger.warning(f"{file} names a server's key, so it is not copied into --output_dir.")
