"""The sampler's kernels under Triton's interpreter."""

from types import SimpleNamespace

import pytest
import torch

from infer_engines.backends.native.cuda.sampling import TritonSampling
from infer_engines.backends.native.startup.sampling_checks import compare_sampling
from tests.support import sampling

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, for log(0) and a hash that wraps round


@pytest.mark.parametrize(
    "check", [sampling.assert_seeded_tokens, sampling.assert_keeps_ties, sampling.assert_bad_rows_fail_alone]
)
def test_kernels(check):
    check(TritonSampling())


def test_against_float64():
    sampling.assert_follows_float64(TritonSampling(), torch.bfloat16)


def test_self_test_passes():
    info = SimpleNamespace(tokenizer=SimpleNamespace(eos_token_id=None, pad_token_id=None))
    compare_sampling(TritonSampling(), info, torch.float16, torch.device("cpu"))
