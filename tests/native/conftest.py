import pytest


@pytest.fixture(autouse=True)
def parallel_kernels(several_torch_threads):
    """The C kernels split their work among torch's threads."""
