"""ms-swift's `patch_lmdeploy` and `LmdeployEngine`, on TurboMind's real Python.

Faked: the native module (fake_turbomind.py) and the GPUs (no_gpu.py).
"""

import contextlib

import pytest
import torch

from swiftlite.compat import LmdeployEngine, patch_lmdeploy
from tests.backends.lmdeploy.on_turbomind import gap_to, policy, turbomind
from tests.backends.lmdeploy.test_turbomind_devices_patch import devices_in_use
from tests.compat.checks import assert_runs
from tests.support import models
from tests.support.oracle import TOLERANCE


@pytest.fixture
def release():
    with turbomind("0.7.2") as release:
        yield release


def start_on_the_third_device(saved):
    from lmdeploy.messages import TurbomindEngineConfig
    from lmdeploy.turbomind import TurboMind

    config = TurbomindEngineConfig(dtype="float16")
    config.devices = [2]
    return TurboMind.from_pretrained(saved, models.smol_tokenizer(), engine_config=config)


def test_turbomind_takes_its_configs_devices_and_new_weights(release, saved):
    patch_lmdeploy(load_weights=True)
    model = start_on_the_third_device(saved)
    assert devices_in_use(release) == [2]
    model.load_weights(policy(1).state_dict())
    assert gap_to(policy(1), model.create_instance()) < TOLERANCE


def test_without_load_weights_it_is_not_reloadable(release, saved):
    patch_lmdeploy()
    with pytest.raises(RuntimeError, match="reloadable"):
        start_on_the_third_device(saved).load_weights(policy(1).state_dict())


def test_engine_on_two_devices(release, tmp_path):
    first, second = (policy(seed, vocab_size=len(models.smol_tokenizer())) for seed in (0, 1))
    engine = LmdeployEngine(models.save(first, tmp_path), torch_dtype=torch.float16, tp=2, devices=[2, 3])
    with contextlib.closing(engine.engine):
        assert devices_in_use(release) == [2, 3]
        engine.load_weights(second.state_dict())
        assert_runs(second, engine, temperature=0.7)
