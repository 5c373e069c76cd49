"""Real FSDP1, FSDP2, DeepSpeed ZeRO-3 and DDP on two ranks. `scenarios.py` has what each rank does."""

import json

import pytest

from tests.backends.distributed import scenarios


@pytest.fixture(scope="module")
def outcomes(torchrun, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    status, output = torchrun("--module", scenarios.__name__, folder, checkpoint)
    assert status == 0, output
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_on_two_ranks(outcomes, name):
    for rank, outcome in enumerate(outcomes):
        assert outcome[name] == "passed", f"rank {rank}: {outcome[name]}"
