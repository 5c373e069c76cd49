from tests.backends.environments import Environment
from tests.backends.suite import Suite
from tests.backends.vllm.suites import COVERS, VLLM
from tests.backends.vllm_releases import cpu_build

LEGACY = Environment(
    "vllm-0.7.3",
    # The newer huggingface_hub under this one declares a pytest plugin, which this one lacks.
    {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_LOGGING_LEVEL": "ERROR", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
    cpu_build.convert,
)

_HERE = "tests/backends/vllm_releases"
_CONFORMANCE = ["tests/conformance", "--target=tests.backends.vllm_releases.legacy.target", "-m", "not raw_logprobs"]

SUITES = [
    Suite("vllm-contracts", None, [f"{_HERE}/contracts"], COVERS),
    Suite("vllm-current-device", VLLM, [f"{_HERE}/test_current_device.py", f"{_HERE}/test_compat.py"], COVERS),
    Suite("vllm-0.33", VLLM, [f"{_HERE}/first_runner"], COVERS),
    Suite("vllm-0.7.3", LEGACY, [f"{_HERE}/legacy"], COVERS),
    Suite("vllm-0.7.3-conformance", LEGACY, _CONFORMANCE, COVERS),
]
