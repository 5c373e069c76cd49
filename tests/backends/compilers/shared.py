import inspect

from tests.native import test_kernels

# The checks against float64, for a module that has a fixture `kernels` of its own.
KERNEL_TESTS = {
    name: test
    for name, test in vars(test_kernels).items()
    if name.startswith("test_") and [*inspect.signature(test).parameters][:1] == ["kernels"]
}
