"""Real FSDP1, FSDP2, DeepSpeed ZeRO-3 and DDP on two ranks. `scenarios.py` has what each rank does."""

import json
import time

import pytest

from tests.backends.distributed import scenarios
from tests.backends.distributed.conftest import two_ranks
from tests.support.engines import PATIENCE


@pytest.fixture(scope="module")
def play(checkpoint, tmp_path_factory):
    """Has both ranks play a scenario, and gives the outcome on each."""
    folder = tmp_path_factory.mktemp("ranks")
    with two_ranks("--module", scenarios.__name__, folder, checkpoint) as (process, output):

        def play(name):
            assert process.poll() is None, "the ranks ended in an earlier scenario"
            print(name, file=process.stdin, flush=True)
            deadline = time.monotonic() + 2.5 * PATIENCE
            while not (folder / name).exists():
                assert process.poll() is None, output()
                if time.monotonic() > deadline:
                    process.terminate()
                    pytest.fail(f"a rank hung:\n{output()}")
                time.sleep(0.02)
            return json.loads((folder / name).read_text())

        yield play
        process.stdin.close()
        assert process.wait(PATIENCE) == 0, output()


@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_on_two_ranks(play, name):
    outcomes = play(name)
    assert outcomes == ["passed", "passed"], "\n".join(f"rank {rank}: {each}" for rank, each in enumerate(outcomes))
