from functools import partial

import pytest

from tests.backends.vllm.target import OPTIONS
from tests.distributed.conftest import torchrun  # noqa: F401


@pytest.fixture
def start(load):
    return partial(load, backend="vllm", **OPTIONS)
