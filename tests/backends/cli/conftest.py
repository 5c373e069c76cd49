from tests.cli.conftest import infer, swift  # noqa: F401
