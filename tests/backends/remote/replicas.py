"""What each of two DDP ranks does with a `TrainerSync`, with one server between them and with one each."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import distributed

from swiftlite import InvalidRequestError, WeightSyncError, load_engine
from swiftlite.rollout.trainer_sync import TrainerSync
from tests.backends.remote.target import ADMIN_KEY
from tests.support import models, oracle
from tests.support.engines import probe


class Trainer:
    def __init__(self, model):
        self.model, self.model_wrapped = model, torch.nn.parallel.DistributedDataParallel(model)
        self.state, self.callback_handler, self.is_in_train = SimpleNamespace(), SimpleNamespace(callbacks=[]), True


def follow(url, *, sends):
    model = models.with_lora(models.small(seed=1))
    trainer = Trainer(model)
    state = trainer.state
    with load_engine(url, "remote", admin_key=ADMIN_KEY) as engine:
        sync = TrainerSync(engine)
        engine.update_weights = updates = mock.Mock(wraps=engine.update_weights)
        for state.global_step in (0, 1, 1, 2):
            with sync.current(trainer):
                assert engine.weight_version == state.global_step
                oracle.assert_matches(model, probe(engine))
        sent = [call.kwargs.get("adapter", "all") for call in updates.call_args_list]
        assert sent == (["all", "policy", "policy"] if sends else [])

        state.global_step += 1
        if distributed.get_rank() == 0:
            updates.side_effect = InvalidRequestError("the disk is full")
        kind = WeightSyncError if distributed.get_rank() else InvalidRequestError
        with pytest.raises(kind, match="the disk is full"), sync.current(trainer):
            pass


def main(*urls):
    distributed.init_process_group("gloo")
    follow(urls[0], sends=distributed.get_rank() == 0)
    follow(urls[distributed.get_rank()], sends=True)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
