"""`attach` on GRPO across two gloo ranks. `ranks.py` has what each rank does."""

from tests.backends.distributed.conftest import torchrun  # noqa: F401
from tests.backends.trl import ranks


def test_ddp_fsdp2_and_zero3(torchrun, tmp_path):  # noqa: F811
    status, output = torchrun("--module", ranks.__name__, tmp_path)
    assert status == 0, output
