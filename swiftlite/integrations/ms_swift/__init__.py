"""ms-swift's `rlhf` and `sample` on our engine. Importing this does not import ms-swift."""

from swiftlite.integrations.ms_swift.installation import PLUGIN, install

__all__ = ["PLUGIN", "install"]
