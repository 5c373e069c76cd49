import pytest

from swiftlite import load_engine

pytest.register_assert_rewrite("tests.release.signatures")


@pytest.fixture(scope="package")
def engine(checkpoint):
    with load_engine(checkpoint, device="cpu", dtype="float32") as engine:
        yield engine
