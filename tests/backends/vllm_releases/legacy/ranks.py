"""What each of two ranks does with vLLM 0.7.3. `test_backend.py` starts them."""

import pytest
from torch import distributed
from vllm.worker.cpu_worker import CPUWorker

from swiftlite import UnsupportedError, load_engine
from tests.backends.vllm_releases.legacy.target import OPTIONS
from tests.support import models, oracle
from tests.support.engines import request, rollout


class AnyRankWorker(CPUWorker):
    """Under torchrun every rank drives its own worker. vLLM allows that for its GPU worker alone."""

    def __init__(self, *, is_driver_worker, **arguments):
        super().__init__(is_driver_worker=False, **arguments)
        self.is_driver_worker = self.model_runner.is_driver_worker = is_driver_worker


def start(**options):
    return load_engine(models.small(), "vllm", tokenizer=models.smol_tokenizer(), **OPTIONS, **options)


def main():
    with pytest.raises(UnsupportedError, match=r"before torch\.distributed is initialised"):
        start()
    distributed.init_process_group("gloo")
    with pytest.raises(UnsupportedError, match="torchrun on a CPU"):
        start()
    rank = distributed.get_rank()
    own = [request(20 + position, seed=rank) for position in range(1 + rank)]
    for size in (1, 2):
        with start(tensor_parallel_size=size, worker_cls=f"{__name__}.AnyRankWorker") as engine:
            for seed in (1, 2):
                engine.update_weights(models.small(seed=seed))
                responses = engine.infer(own, rollout(n=2))
                assert [response.prompt_token_ids for response in responses] == [each.token_ids for each in own]
                oracle.assert_matches(models.small(seed=seed), responses)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
