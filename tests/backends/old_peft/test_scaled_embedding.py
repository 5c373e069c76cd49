"""Old releases of peft add an embedding's LoRA after its scale, so merging it in would scale it too."""

import pytest

from swiftlite import WeightSyncError
from tests.support import models


def test_lora_on_a_scaled_embedding_is_refused(load):
    engine = load(models.small("gemma2"), share_weights=False)
    policy = models.with_lora(models.small("gemma2"), target_modules=["embed_tokens"])
    with pytest.raises(WeightSyncError, match=r"scale.*upgrade"):
        engine.update_weights(policy)
