"""The patch for TurboMind 0.9 to 0.13, on each release's real Python.

Faked: the native module (fake_turbomind.py) and the GPUs (no_gpu.py).
"""

import asyncio
import inspect

import pytest

from infer_engines.patching import patches
from tests.backends.lmdeploy import releases
from tests.backends.lmdeploy.fake_turbomind import Crash
from tests.backends.lmdeploy.on_turbomind import copy_without, gap_to, policy, start_alone, turbomind
from tests.support.oracle import TOLERANCE

PATCH = "turbomind-repeated-reloads"


@pytest.fixture(scope="module", params=releases.WITH_UPDATE_PARAMS)
def release(request):
    with turbomind(request.param) as release:
        yield release


@pytest.fixture
def patched(release):
    with patches.applied(PATCH):
        yield


def send(model, module, groups=(".layers.0.", ".layers.1.", None), finishes=True):
    from lmdeploy.serve.openai.protocol import UpdateParamsRequest

    for group in groups:
        weights = module.state_dict().items()
        tensors = {name: t for name, t in weights if (group in name if group else ".layers." not in name)}
        finished = finishes and group == groups[-1]
        model.update_params(UpdateParamsRequest(serialized_named_tensors=tensors, finished=finished))


def test_without_it_the_second_round_writes_nothing(release, saved):
    model = start_alone(saved, empty_init=True)
    send(model, policy(1))
    assert gap_to(policy(1), model.create_instance()) < TOLERANCE
    send(model, policy(2), finishes=False)
    assert gap_to(policy(1), model.create_instance()) < TOLERANCE


def test_starting_the_converter_again_would_not_be_enough(release, saved):
    """Why the patch gets new tensors."""
    model = start_alone(saved)
    if inspect.signature(model._get_model_params).parameters:
        model._get_model_params(model.model_comm, model._tm_model.tm_params)
    with pytest.raises(Crash, match="freed"):
        send(model, policy(1))


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("fields", [{"empty_init": True}, {"tp": 2, "devices": [3, 1]}], ids=["empty", "two devices"])
def test_every_round_is_written(release, saved, fields):
    model = start_alone(saved, **fields)
    instance = model.create_instance()  # a pipeline keeps its instances
    for seed in (1, 2, 3):
        send(model, policy(seed))
        assert gap_to(policy(seed), instance) < TOLERANCE
    [native] = release.native.models
    assert native.devices_of_weights == set(fields.get("devices", [0]))


@pytest.mark.usefixtures("patched")
def test_round_that_leaves_a_layer_out_raises_and_the_next_recovers(saved):
    model = start_alone(saved)
    with pytest.raises(RuntimeError, match=r"left out.*layers\.1"):
        send(model, policy(1), groups=(".layers.0.", None))
    send(model, policy(2))
    assert gap_to(policy(2), model.create_instance()) < TOLERANCE


@pytest.mark.usefixtures("patched")
def test_checkpoint_that_leaves_a_tensor_out_raises(saved, tmp_path):
    with pytest.raises(RuntimeError, match=r"checkpoint left out.*norm"):
        start_alone(copy_without(saved, "model.norm.weight", tmp_path))


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize("release", releases.WITH_UPDATE_PARAMS[1:], indirect=True)
def test_after_a_sleep_at_level_2_the_native_model_is_kept(release, saved):
    model = start_alone(saved)
    [native] = release.native.models
    for seed in (1, 2):
        if inspect.isawaitable(asleep := model.sleep(2)):
            asyncio.run(asleep)
        model.wakeup(["weights"])
        send(model, policy(seed))
        model.wakeup(["kv_cache"])
        assert gap_to(policy(seed), model.create_instance()) < TOLERANCE
    assert list(release.native.models) == [native]

    if inspect.isawaitable(asleep := model.sleep(1)):
        asyncio.run(asleep)
    with pytest.raises(RuntimeError, match=r"sleep\(2\)"):
        send(model, policy(1))
