import pytest

from swiftlite import load_engine
from tests.support import models
from tests.support.servers import deployed


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Its context is so long that an answer which is not stopped outlasts any test."""
    return models.save(models.tiny(max_position_embeddings=2**18), tmp_path_factory.mktemp("long", numbered=False))


@pytest.fixture(scope="session")
def adapter(tmp_path_factory):
    models.with_lora(models.tiny()).save_pretrained(folder := tmp_path_factory.mktemp("lora"))
    return folder


@pytest.fixture(scope="session")
def engine(folder):
    with load_engine(folder, device="cpu", dtype="float32", max_model_len=4096) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(folder, adapter):
    """One process for all the tests that leave it running. None of them may make it log a failure."""
    flags = ["--adapters", f"tuned={adapter}", "--served_model_name", "org/tiny", "--torch_dtype", "float32"]
    limits = ["--native_kv_cache_bytes", 2**29, "--max_batch_size", 8]
    with deployed(folder, *flags, *limits, variables={"SWIFTLITE_API_KEY": "secret"}) as server:
        yield server
    assert server.process.returncode == 0
    assert "Traceback" not in server.log()
