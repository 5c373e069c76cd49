import pytest
import torch

from tests.support import oracle


@pytest.fixture
def assert_trainable():
    """A padded forward pass, as a trainer would make it, gives the batch's logprobs."""

    @torch.no_grad()
    def assert_trainable(model, batch, temperature=1.0):
        input_ids = torch.cat([batch.prompt_ids, batch.completion_ids], dim=1)
        positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
        keep = batch.completion_ids.shape[1] + 1
        logits = model(input_ids, batch.attention_mask, positions, logits_to_keep=keep).logits[:, :-1] / temperature
        logprobs = logits.log_softmax(-1).gather(2, batch.completion_ids[..., None])[..., 0]
        torch.testing.assert_close(logprobs * batch.completion_mask, batch.logprobs, atol=oracle.TOLERANCE, rtol=0)

    return assert_trainable
