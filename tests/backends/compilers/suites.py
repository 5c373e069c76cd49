from tests.backends.suite import NATIVE, Suite

# Under qemu, attention with the most heads would take as long as all the rest.
_ARGUMENTS = ["tests/backends/compilers", "-k", "not (test_arm and test_attention and sizes2)"]

SUITES = [Suite("compilers", None, _ARGUMENTS, (NATIVE,))]
