import pytest

from swiftlite import load_engine
from tests.support import models
from tests.support.servers import served


@pytest.fixture(scope="package")
def engine():
    """Its context is so long that an answer which is not stopped outlasts any test."""
    model = models.tiny(max_position_embeddings=2**18)
    with load_engine(model, tokenizer=models.smol_tokenizer(), device="cpu", kv_cache_bytes=2**29) as engine:
        yield engine


@pytest.fixture(scope="package")
def server(engine):
    with served(engine, max_body_bytes=2**16) as server:
        yield server
