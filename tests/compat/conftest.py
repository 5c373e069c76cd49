import pytest
import torch

from swiftlite.compat import TransformersEngine
from tests.support import models


@pytest.fixture(scope="module")
def engine(checkpoint):
    engine = TransformersEngine(checkpoint, torch_dtype=torch.float32, device_map="cpu", max_batch_size=4)
    yield engine
    engine.engine.close()


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    """A PEFT model on the weights of `checkpoint`, and its folder."""
    model, folder = models.with_lora(models.tiny()), tmp_path_factory.mktemp("adapter")
    model.save_pretrained(folder)
    return model, str(folder)
