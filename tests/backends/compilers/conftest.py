import pytest
import torch


@pytest.fixture(autouse=True)
def three_threads():
    """So that few loops divide evenly."""
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)
