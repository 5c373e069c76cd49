from tests.backends.gpu_rehearsal.suites import GPU_MACHINE
from tests.backends.sglang.suites import SGLANG
from tests.backends.suite import NATIVE, Suite

_EARLIER = ["tests/backends/architectures/test_earlier_releases.py"]

SUITES = [
    Suite("architectures", None, ["tests/backends/architectures/test_models.py"], (NATIVE,)),
    Suite("architectures-5.17", GPU_MACHINE, _EARLIER, (NATIVE,)),
    Suite("architectures-5.19", SGLANG, _EARLIER, (NATIVE,)),
]
