from tests.backends.environments import Environment
from tests.backends.sglang.cpu_build import finish
from tests.backends.suite import SWIFTLITE, Suite

# Without USE_HF, ms-swift looks for models on ModelScope.
MS_SWIFT = Environment("ms-swift", {"USE_HF": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "LOG_LEVEL": "WARNING"}, finish)

SUITES = [Suite("ms-swift", MS_SWIFT, ["tests/backends/ms_swift"], (SWIFTLITE,))]
