from dataclasses import replace

from swiftlite import Capability
from tests.conformance import targets

_LATEST = targets.TARGETS[1]

TARGETS = [replace(_LATEST, required=_LATEST.required - {Capability.BEAM_SEARCH}, vision_kinds=())]
