from tests.backends.environments import Environment
from tests.backends.suite import LMDEPLOY_BACKEND, Suite

# Compiling its rotary embedding would take longer than the tests.
LATEST = Environment("lmdeploy", {"TORCHDYNAMO_DISABLE": "1"})
# The project's own huggingface_hub declares a pytest plugin that this older one does not have.
OLD = Environment("turbomind", {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
COVERS = (LMDEPLOY_BACKEND,)
_ON_TURBOMIND = ("devices_patch", "reloads_patch", "backend", "compat")
_ON_LATEST_TURBOMIND = ("turbomind_rebuilds_patch", "turbomind_rebuilds_backend")


def _files(*names):
    return [f"tests/backends/lmdeploy/test_{name}.py" for name in names]


def _pytorch(target):
    own = _files("pytorch_backend", "pytorch_patches", "pytorch_compat")
    return ["tests/conformance", *own, f"--target=tests.backends.lmdeploy.{target}"]


SUITES = [
    Suite("lmdeploy", LATEST, _pytorch("target"), COVERS),
    Suite("lmdeploy-0.14", LATEST, _pytorch("target_oldest"), COVERS),
    Suite("turbomind", OLD, _files(*(f"turbomind_{name}" for name in _ON_TURBOMIND)), COVERS),
    Suite("lmdeploy-releases", LATEST, _files("contracts", "latest_releases", *_ON_LATEST_TURBOMIND), COVERS),
]
