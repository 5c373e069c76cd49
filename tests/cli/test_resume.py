"""Which result files a job takes for its own."""

import shutil
from pathlib import Path

import pytest

from tests.support import models
from tests.support.files import records, write

OUT = Path("out.jsonl")


def test_what_counts_as_another_job(infer, checkpoint, loads):
    shutil.copytree(checkpoint, "copy")
    write("copy/optimizer.pt", "no part of the model")
    infer()
    write(OUT, OUT.read_bytes()[:-9])
    torn = OUT.read_bytes()
    other = models.save(models.tiny(seed=1), Path("other"))
    for outcome, cause in [
        (infer(model=other), "the model differs"),
        (infer(dataset="sums.jsonl#5"), "the data differs"),
        (infer("--seed", 1), "seed was unset and is now 1"),
        (infer("--max_new_tokens", 4), "max_new_tokens was 3 and is now 4"),
        (infer("--system", "Be brief. " * 20), "system was unset"),
        (infer("--torch_dtype", "bfloat16"), "dtype was unset"),
    ]:
        assert cause in outcome.status
    assert (OUT.read_bytes(), len(loads)) == (torn, 1)
    assert infer("--native_kv_cache_bytes", 2**26, "--seed", 42, model="copy").status == 0
    assert len(records()) == 6


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("stored/format_*")), ids=lambda path: path.name)
def test_file_of_an_earlier_release_is_known_and_scored(swift, stored):
    """Never edit these files: a format that changes needs a new folder, and a way to read the old one."""
    shutil.copytree(stored, ".", dirs_exist_ok=True)
    outcome = swift("infer", "arguments.yaml", "--metric", "math")
    assert "is already complete: 3 rows, 1 failed" in outcome.err
    assert "math pass@2" in outcome.out
    assert OUT.read_bytes() == (stored / OUT).read_bytes()
