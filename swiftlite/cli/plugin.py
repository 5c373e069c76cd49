"""`swiftlite plugin`: where the file for ms-swift's `--external_plugins` is."""

from collections.abc import Sequence
from dataclasses import dataclass

from swiftlite.cli.parsing import parse
from swiftlite.integrations.ms_swift import PLUGIN


@dataclass(frozen=True)
class PluginFlags:
    """Print the path of the file with which ms-swift's own program generates on swiftlite's engine."""


def run(arguments: Sequence[str]) -> int:
    parse(PluginFlags, "plugin", arguments)
    print(PLUGIN)
    return 0
