"""The releases of transformers that GPU machines and ms-swift have, whose caches differ from the latest's."""

import pytest
import transformers

from tests.backends.architectures.checks import PAGED, RECURRENT, UNPAGED, run
from tests.support import oracle
from tests.support.architectures import tiny_of

WAYS = {"qwen3_5": RECURRENT, "nemotron_h": RECURRENT, "lfm2": RECURRENT, "deepseek_v32": UNPAGED, "gpt_oss": PAGED}


@pytest.mark.parametrize("model_type", WAYS)
def test_runs_natively(model_type):
    assert transformers.__version__ in ("5.17.0", "5.19.0")
    way, reasons, gap = run(tiny_of(model_type))
    assert (way, reasons) == (WAYS[model_type], [])
    assert gap < oracle.TOLERANCE
