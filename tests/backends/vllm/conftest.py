from functools import partial

import pytest

from tests.backends.distributed.conftest import torchrun  # noqa: F401
from tests.backends.vllm.target import OPTIONS


@pytest.fixture
def start(load):
    return partial(load, backend="vllm", **OPTIONS)
