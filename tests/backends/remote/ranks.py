"""What each of two FSDP2 ranks does with one server between them. An unsharded twin is the oracle."""

import sys

import pytest
from torch import distributed

from swiftlite import AdapterRequest, WeightSyncError, check_parity, gather_weights, load_engine
from tests.backends.distributed.scenarios import fsdp2
from tests.backends.remote.target import ADMIN_KEY
from tests.support import models, oracle
from tests.support.engines import probe


def policy(seed):
    return models.with_lora(models.small(seed=seed), seed)


def main(url):
    distributed.init_process_group("gloo")
    for round_, options in enumerate([{}, {"shared_memory": False, "transport": "gloo"}]):
        with load_engine(url, "remote", admin_key=ADMIN_KEY, bucket_bytes=1 << 16, **options) as engine:
            sharded, twin, before = fsdp2(policy(round_ + 1)), policy(round_ + 1), 3 * round_
            assert engine.update_weights(sharded).version == before + 1
            oracle.assert_matches(twin, probe(engine))
            assert check_parity(engine, sharded).weights_match
            distributed.barrier()
            assert engine.update_weights(gather_weights(sharded, part="base")).version == before + 2
            assert engine.update_weights(sharded, adapter="a").version == before + 3
            assert check_parity(engine, sharded, adapter_request=AdapterRequest("a")).weights_match
            distributed.barrier()

    def failing():
        for name, tensor in fsdp2(models.small()).state_dict().items():
            if name == "lm_head.weight" and distributed.get_rank() == 1:
                raise OSError("the disk is full")
            yield name, tensor

    with load_engine(url, "remote", admin_key=ADMIN_KEY, bucket_bytes=1 << 16) as engine:
        with pytest.raises(WeightSyncError, match="the disk is full"):
            engine.update_weights(failing())
        with pytest.raises(WeightSyncError, match="complete update"):
            probe(engine)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
