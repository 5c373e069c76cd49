import os

from tests.backends import nvidia_stubs
from tests.backends.environments import Environment
from tests.backends.suite import NATIVE, Suite

TORCH = Environment("torch-2.5", finish=nvidia_stubs.link)


class OnOldestTorch(Environment):
    def build(self):
        own, below = super().build(), TORCH.build()
        path = os.pathsep.join([own["PYTHONPATH"], below["PYTHONPATH"]])
        # The project's own huggingface_hub declares a pytest plugin that the older one does not have.
        return own | {"PYTHONPATH": path, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}


def _suite(backend, environment, file, covered):
    target = f"--target=tests.backends.oldest.target_{backend}"
    return Suite(f"oldest-{backend}", OnOldestTorch(environment), ["tests/conformance", file, target], (covered,))


SUITES = [
    _suite("native", "transformers-4.53", "tests/backends/oldest/test_architectures.py", NATIVE),
    _suite("transformers", "transformers-4.49", "tests/backends/oldest/test_fallback.py", f"{NATIVE}startup/"),
]
