"""The C kernels as clang builds them for this CPU."""

import os
from pathlib import Path

import pytest
import torch

from infer_engines.backends.native.cpu import build
from infer_engines.backends.native.cpu.kernels import Kernels
from tests.backends.compilers.shared import KERNEL_TESTS
from tests.native.test_decoder_layer import fused_layers, test_layer_keeps_its_loras  # noqa: F401
from tests.native.test_invariant_operators import dtype, mode, test_grouped_matmul, test_operator  # noqa: F401

globals().update(KERNEL_TESTS)


@pytest.fixture(scope="module", autouse=True)
def clang():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CC", "clang")
        patch.setattr(build, "FLAGS", (*build.FLAGS, "-Wall", "-Werror"))
        yield


@pytest.fixture(scope="module", params=build.ELEMENTS, ids=str)
def kernels(request, clang):
    return Kernels(request.param)


def test_they_run_on_torchs_threads(kernels, threads):
    def new_threads(work):
        before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
        work()
        return len(set(os.listdir("/proc/self/task")) - before)  # noqa: PTH208

    def in_a_thread_that_has_no_workers_yet():
        torch.set_num_threads(3)
        return new_threads(lambda: kernels.linear(x, x, None)), new_threads(x.exp)

    x = torch.ones(512, 512, dtype=kernels.dtype)
    assert threads.submit(in_a_thread_that_has_no_workers_yet).result() == (2, 0)
    assert "libomp" not in Path("/proc/self/maps").read_text()
