import importlib
from functools import partial

import pytest

from tests.backends.lmdeploy.on_turbomind import policy
from tests.support import models


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return models.save(policy(0), tmp_path_factory.mktemp("saved"))


@pytest.fixture
def pytorch_options(request):
    """Importing the conformance target picks the release, and puts its PyTorch engine on the CPU."""
    [target] = importlib.import_module(request.config.getoption("target")).TARGETS
    assert target.backend == "lmdeploy", "run this with --target=tests.backends.lmdeploy.target"
    return target.options


@pytest.fixture
def start_pytorch(load, pytorch_options):
    return partial(load, backend="lmdeploy", **pytorch_options)
