"""What each of two ranks does with an attached model. Its unsharded twin takes the same steps, and is the oracle."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel, register_fsdp_forward_method
from trl.models.utils import unwrap_model_for_generation

import swiftlite
from infer_engines.engine.engine import Engine
from infer_engines.weights.modules import unwrap
from swiftlite import EngineError
from tests.backends.distributed.scenarios import base, fsdp1, fsdp2, policy, step, zero3
from tests.integrations.generate.support import OPTIONS, assert_greedy_matches, batch
from tests.integrations.generate.test_trainers import gkd
from tests.support import oracle


def counted():
    return mock.patch.object(Engine, "infer", autospec=True, side_effect=Engine.infer)


def matches(model, twin, **kwargs):
    """Each rank has its own prompts and length."""
    rank = distributed.get_rank()
    return assert_greedy_matches(model, twin, **batch([3, 5], seed=rank) | {"max_new_tokens": 3 + rank} | kwargs)


def falls_back_together(model, twin, infer):
    is_first = distributed.get_rank() == 0
    count = infer.call_count
    lengths = {"max_new_tokens": 3, "synced_gpus": True}  # the twin then waits for the other rank too
    matches(model, twin, **lengths, no_repeat_ngram_size=int(is_first))
    assert infer.call_count == count
    matches(model, twin, **lengths, eos_token_id=5000 if is_first else 2)  # which shows only after the update
    with pytest.raises(ValueError if is_first else EngineError, match="max_length"):
        model.generate(**batch(), max_length=3 if is_first else 12, synced_gpus=True)


def with_fsdp2(make):
    model, twin = fsdp2(make()), make()
    with swiftlite.attach(model, **OPTIONS), counted() as infer:
        before = matches(model, twin)
        register_fsdp_forward_method(model, "generate")  # as `Trainer.train` does
        step(model), step(twin)
        assert not torch.equal(matches(model, twin), before)
        assert infer.call_count == 2
        falls_back_together(model, twin, infer)
        step(model), step(twin)
        matches(model, twin)
    with counted() as infer:
        matches(model, twin, max_new_tokens=3)
        assert infer.call_count == 0
        with swiftlite.attach(model, **OPTIONS):
            matches(model, twin)
        assert infer.call_count == 1


def with_fsdp1():
    model, twin = fsdp1(base(), use_orig_params=True), base()
    with swiftlite.attach(model, **OPTIONS), counted() as infer:
        step(model), step(twin)
        for recurse in (False, True):  # as online DPO and Seq2SeqTrainer do
            with FullyShardedDataParallel.summon_full_params(model, recurse=recurse):
                matches(model.module, twin)
            step(model), step(twin)
        assert infer.call_count == 2


def with_zero3():
    model, twin = zero3(base()), base()
    accelerator = Accelerator(cpu=True)
    with (
        mock.patch("trl.distributed.DistributedBackend", return_value=SimpleNamespace(is_zero3=True)),
        mock.patch.object(accelerator, "unwrap_model", unwrap),
        swiftlite.attach(model, **OPTIONS),
        counted() as infer,
    ):
        for gathers in (True, False):
            step(model), step(twin)
            with unwrap_model_for_generation(model, accelerator, gather_deepspeed3_params=gathers) as unwrapped:
                matches(unwrapped, twin)
        assert infer.call_count == 2
        falls_back_together(model.module, twin, infer)


def with_ddp():
    model = torch.nn.parallel.DistributedDataParallel(base())
    with swiftlite.attach(model, **OPTIONS | {"share_weights": False}), counted() as infer:
        step(model)
        if distributed.get_rank() == 0:  # no other rank is needed
            matches(model.module, model.module)
            assert infer.call_count == 1
        falls_back_together(model.module, model.module, infer)


def gkd_with_ddp(folder):
    trainer, infer = gkd(folder, per_device_train_batch_size=1, ddp_backend="gloo"), Engine.infer

    def checked(engine, requests, config, **options):
        responses = infer(engine, requests, type(config)(**vars(config) | {"logprobs": True}), **options)
        oracle.assert_matches(trainer.model, responses, temperature=0.9)
        return responses

    with (
        swiftlite.attach(trainer, **OPTIONS | {"share_weights": False}),
        mock.patch.object(Engine, "infer", autospec=True, side_effect=checked) as calls,
    ):
        trainer.train()
    assert (calls.call_count, trainer.args.world_size) == (2, 2)


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    with_fsdp2(base)
    with_fsdp2(policy)
    with_fsdp1()
    with_ddp()
    gkd_with_ddp(sys.argv[1])
    with_zero3()
    distributed.destroy_process_group()
