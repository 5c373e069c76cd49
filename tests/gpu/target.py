import os
from dataclasses import replace

from tests.conformance import targets

DEVICE = os.environ.get("SWIFTLITE_TEST_DEVICE", "cuda")
FAST = {"device": DEVICE, "kernels": True, "graphs": True}  # so that a fallback is an error

TARGETS = [replace(targets.TARGETS[0], options=FAST | {"kv_cache_bytes": 2**28})]
