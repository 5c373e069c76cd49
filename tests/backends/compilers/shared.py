import inspect

from infer_engines.backends.native.cpu.sampling import CpuSampling
from tests.native import test_kernels
from tests.support import sampling


def test_sampling(kernels):
    sampling.assert_seeded_tokens(CpuSampling(kernels))
    sampling.assert_follows_float64(CpuSampling(kernels), kernels.dtype)


# The checks against float64, for a module that has a fixture `kernels` of its own.
KERNEL_TESTS = {
    name: test
    for name, test in vars(test_kernels).items()
    if name.startswith("test_") and [*inspect.signature(test).parameters][:1] == ["kernels"]
} | {"test_sampling": test_sampling}
