from dataclasses import replace

from tests.conformance import targets

# With these options, a fallback is an error.
TARGETS = [replace(targets.TARGETS[0], options={"kernels": True, "graphs": True}, vision_kinds=())]
