"""How the SGLang patch tells which tensors a loader has read. The loaders here are plain torch."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from patches.sglang import tracking_loads


class Model(torch.nn.Module):
    def load_weights(self, weights):
        target = torch.empty(2)
        with ThreadPoolExecutor(1) as pool:
            for name, tensor in weights:
                if name == "copied":
                    target.copy_(tensor[:2])
                elif name == "copied on a thread":
                    pool.submit(target.copy_, tensor[:2])
                elif name == "only viewed":
                    tensor.narrow(0, 0, 2)
                elif name == "too long":
                    target.copy_(tensor)


def test_tensor_that_is_skipped_or_only_viewed_is_unread():
    model, unread = Model(), set()
    with tracking_loads(model, unread):
        model.load_weights((name, torch.ones(4)) for name in ("copied", "only viewed", "copied on a thread", "skipped"))
    assert unread == {"only viewed", "skipped"}


def test_model_and_thread_pools_are_put_back_when_the_loader_raises():
    model, submit = Model(), ThreadPoolExecutor.submit
    with pytest.raises(RuntimeError, match="must match"), tracking_loads(model, set()):
        model.load_weights([("too long", torch.ones(4))])
    assert "load_weights" not in vars(model)
    assert ThreadPoolExecutor.submit is submit
