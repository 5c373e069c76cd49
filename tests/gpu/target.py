from dataclasses import replace

from tests.conformance import targets
from tests.gpu.monitor import DEVICE

FAST = {"device": DEVICE, "kernels": True, "graphs": True}  # so that a fallback at load is an error

TARGETS = [replace(targets.TARGETS[0], options=FAST | {"kv_cache_bytes": 2**28})]
