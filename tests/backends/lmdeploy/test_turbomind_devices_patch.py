"""The patch for TurboMind 0.7.0.post2 to 0.8, on each release's real Python.

Faked: the native module (fake_turbomind.py) and the GPUs (no_gpu.py).
"""

import gc

import pytest

from infer_engines.patching import patches
from tests.backends.lmdeploy import no_gpu, releases
from tests.backends.lmdeploy.on_turbomind import gap_to, policy, turbomind
from tests.support import models
from tests.support.oracle import TOLERANCE

PATCH = "turbomind-devices-and-reload"


@pytest.fixture(scope="module", params=releases.BEFORE_UPDATE_PARAMS)
def release(request):
    with turbomind(request.param) as release:
        yield release


@pytest.fixture
def patched(release):
    with patches.applied(PATCH):
        yield


def start(path, tp=1, **options):
    from lmdeploy.messages import TurbomindEngineConfig
    from lmdeploy.turbomind import TurboMind

    gc.collect()
    config = TurbomindEngineConfig(dtype="float16", tp=tp)
    return TurboMind.from_pretrained(path, models.smol_tokenizer(), engine_config=config, **options)


def devices_in_use(release):
    [native] = release.native.models
    return sorted(native.devices_of_weights)


def test_without_it_devices_are_ignored_and_nothing_reloads(release, saved):
    model = start(saved, devices=[2], reloadable=True)
    assert devices_in_use(release) == [0]
    assert not hasattr(model, "load_weights")
    assert not hasattr(model, "update_params")


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("devices", [[2], [2, 3], [3, 1]], ids=str)
def test_devices_are_taken_or_refused_with_the_reason(release, saved, devices):
    if release.version == "0.8.0":
        reason = "CUDA_VISIBLE_DEVICES"
    else:
        reason = "count up" if devices == [3, 1] and release.version != "0.7.2" else None
    if reason:
        with pytest.raises(ValueError, match=reason):
            start(saved, len(devices), devices=devices)
        return
    model = start(saved, len(devices), devices=devices)
    assert devices_in_use(release) == sorted(devices)
    assert gap_to(policy(0), model.create_instance()) < TOLERANCE
    assert no_gpu.current_index() == 0


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("tp", [1, 2])
def test_two_reloads_from_a_state_dict(release, saved, tp):
    model = start(saved, tp, reloadable=True, devices=None if release.version == "0.8.0" else [2, 3][:tp])
    instance = model.create_instance()
    for seed in (1, 2):
        assert gap_to(policy(seed), instance) > 100 * TOLERANCE
        model.load_weights(policy(seed).state_dict())
        assert gap_to(policy(seed), instance) < TOLERANCE


@pytest.mark.usefixtures("patched")
def test_incomplete_state_dict_raises_and_a_complete_one_recovers(saved):
    model = start(saved, reloadable=True)
    with pytest.raises(RuntimeError, match=r"left out.*layers\.1"):
        model.load_weights({name: t for name, t in policy(1).state_dict().items() if ".layers.1." not in name})
    model.load_weights(policy(2).state_dict())
    assert gap_to(policy(2), model.create_instance()) < TOLERANCE


@pytest.mark.usefixtures("patched")
def test_model_that_does_not_ask_is_packed_as_before(release, saved):
    model = start(saved)
    [native] = release.native.models
    assert "layers.0.feed_forward.w1w3.0.weight" in native.weights[0]
    with pytest.raises(RuntimeError, match="reloadable=True"):
        model.load_weights(policy(1).state_dict())
    with pytest.raises(ValueError, match="needs 2 different devices"):
        start(saved, 2, devices=[0])
