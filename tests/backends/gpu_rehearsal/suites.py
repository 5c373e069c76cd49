from tests.backends import nvidia_stubs
from tests.backends.environments import Environment
from tests.backends.suite import NATIVE, Suite

_VARIABLES = {"HF_HUB_OFFLINE": "1", "SWIFTLITE_TEST_DEVICE": "cpu", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
GPU_MACHINE = Environment("gpu-machine", _VARIABLES, nvidia_stubs.link)

# The whole command is one test, and has deadlines of its own.
_ARGUMENTS = ["tests/backends/gpu_rehearsal", "-o", "faulthandler_timeout=0"]
_BENCHMARKS = ("benchmarks/contenders.py", "benchmarks/limit.py", "benchmarks/workloads.py")
_SOURCE = (NATIVE, "swiftlite/__init__.py", "swiftlite/rollout/", *_BENCHMARKS)
_TESTS = ("tests/gpu/", "tests/conformance/", "tests/native/test_architectures.py")

SUITES = [Suite("gpu-rehearsal", GPU_MACHINE, _ARGUMENTS, _SOURCE + _TESTS)]
