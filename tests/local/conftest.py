"""What only the backends that run a transformers model in this process can be asked."""

from functools import partial

import pytest


@pytest.fixture(params=["native", "transformers"])
def start(request, load):
    return partial(load, backend=request.param)
