"""What a trainer does to its model, and checks that we did nothing to it."""

import torch

from tests.support import models


def train_step(model, lr=1e-2):
    """Fused AdamW writes to the tensors without bumping their versions, so no engine can see that it ran."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=lr, fused=True)
    input_ids = torch.tensor([models.random_ids(50)])
    model(input_ids, labels=input_ids).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
