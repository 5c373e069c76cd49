"""For ms-swift's `--external_plugins`: `swift rlhf` and `swift sample` then generate with swiftlite.

SWIFTLITE_ROLLOUT_BACKEND, SWIFTLITE_ROLLOUT_OPTIONS and SWIFTLITE_ROLLOUT_URL choose the engine, which is the native
one by default.
"""

from swiftlite.integrations.ms_swift import install

install()
