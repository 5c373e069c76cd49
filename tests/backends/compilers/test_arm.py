"""The C kernels as gcc and clang build them for Arm. qemu runs them, so this says nothing of their speed."""

import itertools

import pytest

from infer_engines.backends.native.cpu import build
from tests.backends.compilers import arm
from tests.backends.compilers.shared import KERNEL_TESTS

globals().update(KERNEL_TESTS)


@pytest.fixture(scope="module", params=itertools.product(arm.COMPILERS, build.ELEMENTS), ids=str)
def built(request, tmp_path_factory):
    compiler, dtype = request.param
    return arm.compile_for_arm(compiler, dtype, tmp_path_factory.mktemp(compiler)), dtype


@pytest.fixture
def kernels(built):
    with arm.emulated(*built) as kernels:
        yield kernels
