"""What each of two ranks does with vLLM beside its trainer. `test_training.py` starts them."""

import asyncio
import contextlib
from unittest import mock

import pytest
import torch
from torch import distributed

from infer_engines import devices
from infer_engines.backends.vllm.driver import Driver
from swiftlite import AdapterRequest, InvalidRequestError, UnsupportedError, check_parity, load_engine, rollout
from tests.backends.distributed.scenarios import fsdp2
from tests.backends.vllm.checks import assert_reloads
from tests.backends.vllm.target import OPTIONS
from tests.support import engines, models, oracle
from tests.support.engines import probe, request


def start(model, **options):
    return load_engine(model, "vllm", tokenizer=models.smol_tokenizer(), **OPTIONS, **options)


@contextlib.contextmanager
def noting_calls(*functions):
    calls = []

    def noting(function):
        return lambda *arguments: (calls.append(function.__name__), function(*arguments))[1]

    with contextlib.ExitStack() as stack:
        for owner, name in functions:
            stack.enter_context(mock.patch.object(owner, name, noting(getattr(owner, name))))
        yield calls


def one_engine_a_rank(rank):
    with start(fsdp2(models.small())) as engine:
        for _ in range(1 + rank):  # they need not keep in step
            oracle.assert_matches(models.small(), engine.infer([request(seed=rank)], engines.rollout(n=2)))
        with pytest.raises(UnsupportedError, match="one vllm engine"):
            start(models.small())
        assert len(list(engine.stream(request(), engines.rollout()))) == 8
        trainer = fsdp2(models.small(seed=1))
        assert_reloads(engine, (trainer, models.small(seed=1)), (fsdp2(models.small()), models.small()))
        assert not check_parity(engine, trainer).weights_match


def one_engine_split_between_them(rank):
    model, trained = models.small(), models.small(seed=1)
    with start(fsdp2(models.small()), tensor_parallel_size=2, enable_lora=True) as engine:
        own = [request(10 + rank + position, seed=rank) for position in range(1 + 2 * rank)]
        responses = engine.infer(own, engines.rollout(n=2, seed=None, stop=["e"], max_tokens=20))
        assert [response.prompt_token_ids for response in responses] == [each.token_ids for each in own]
        oracle.assert_matches(model, responses)
        with noting_calls((devices, "synchronize"), (Driver, "step")) as calls:
            assert len(engine.infer(own[:rank], engines.rollout())) == rank
        assert calls[0] == "synchronize"  # or the trainer's last all-reduce could still be running

        ids = models.random_ids(20, seed=rank)
        expected = oracle.logprobs(model, ids[:1], ids[1:]).tolist()
        assert engine.score([ids])[0] == pytest.approx(expected, abs=oracle.TOLERANCE)

        if rank == 0:
            with pytest.raises(InvalidRequestError):
                engine.infer([{"token_ids": [-1]}])
        else:
            oracle.assert_matches(model, probe(engine))

        policy = models.with_lora(models.small())
        engine.update_weights(policy, adapter="a")
        responses = engine.infer([request()], engines.rollout(), adapter_request=AdapterRequest("a") if rank else None)
        oracle.assert_matches(policy if rank else model, responses)

        trainer = fsdp2(models.small(seed=1))
        assert_reloads(engine, (fsdp2(models.small(seed=2)), models.small(seed=2)), (trainer, trained))
        assert check_parity(engine, trainer).max_gap < oracle.TOLERANCE
        assert len(rollout.generate(engine, own, engines.rollout(n=2)).texts) == 2 * len(own)

        with pytest.raises(UnsupportedError, match="same steps"):
            engine.stream(request())
        with pytest.raises(UnsupportedError, match="every rank"):
            asyncio.run(engine.infer_async(request()))


def main():
    distributed.init_process_group("gloo")
    for scenario in (one_engine_a_rank, one_engine_split_between_them):
        scenario(distributed.get_rank())
        total = torch.ones(())
        distributed.all_reduce(total)  # the trainer's group has outlived the engine
        assert total == 2
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
