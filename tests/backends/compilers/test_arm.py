"""The C kernels as gcc and clang build them for Arm. qemu runs them, so this says nothing of their speed."""

import itertools
import re
import subprocess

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


@pytest.mark.parametrize("kernel", ["matmul.c", "attention.c"])
@pytest.mark.parametrize("compiler", arm.COMPILERS)
def test_tile_stays_in_neon_registers(compiler, kernel):
    """A whole tile's multiply-adds are on vectors, with no branch or store between them."""
    command = [*arm.COMPILERS[compiler], *build.FLAGS, "-w", "-S", build.SOURCES / kernel, "-o", "-"]
    assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    blocks = re.split(r"\n\.L\w+:|\n\s+c?b\S*\s.*\.L\w+", assembly)  # at labels and branches
    tiles = [block for block in blocks if not re.search(r"\bstu?[rp]\s+q", block)]
    assert max(len(re.findall(r"fmla\s+v\d+\.4s", tile)) for tile in tiles) >= 16
