import importlib
from functools import partial

import pytest


@pytest.fixture
def pytorch_options(request):
    """Importing the conformance target picks the release, and puts its PyTorch engine on the CPU."""
    [target] = importlib.import_module(request.config.getoption("target")).TARGETS
    assert target.backend == "lmdeploy", "run this with --target=tests.backends.lmdeploy.target"
    return target.options


@pytest.fixture
def start_pytorch(load, pytorch_options):
    return partial(load, backend="lmdeploy", **pytorch_options)
