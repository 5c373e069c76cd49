"""Puts our engine into the ms-swift of this process."""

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
    # A checkpoint's args.json would name this file, and then load only where the file is.
    arguments.external_plugins = [
        plugin for plugin in arguments.external_plugins if Path(plugin).expanduser().resolve() != PLUGIN
    ]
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
