from tests.executors.conftest import executor, start  # noqa: F401
