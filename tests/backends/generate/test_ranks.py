"""An attached model under real FSDP1, FSDP2, DeepSpeed ZeRO-3 and DDP. `ranks.py` has what each rank does."""

from tests.backends.distributed.conftest import torchrun  # noqa: F401


def test_on_two_ranks(torchrun, tmp_path):  # noqa: F811
    status, output = torchrun("--module", "tests.backends.generate.ranks", tmp_path)
    assert status == 0, output
