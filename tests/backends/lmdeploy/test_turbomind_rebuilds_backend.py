"""The engine and the backend on TurboMind from 0.14, through LMDeploy's real loader and builders.

Faked: the native module (fake_module_tree.py) and the GPUs (no_gpu.py).
"""

import contextlib
import copy
import gc
from functools import partial

import bitsandbytes  # noqa: F401  # PEFT imports it, and it must not see the faked GPUs
import pytest
import torch

from infer_engines import devices
from infer_engines.backends.base import ModelRequest
from infer_engines.backends.lmdeploy import loading
from infer_engines.patching import patches
from swiftlite import EngineError, WeightSyncError
from tests.backends.lmdeploy import releases
from tests.backends.lmdeploy.fake_module_tree import Model
from tests.backends.lmdeploy.on_turbomind import (
    emptied_before,
    experts,
    policy,
    probe,
    qwen3_5,
    save_fused,
    start_alone,
    turbomind,
    without_vision,
)
from tests.support import models, oracle
from tests.support.engines import assert_idle, request, rollout

NORM = "model.norm.weight"


@pytest.fixture(scope="module", params=releases.WITH_PYTORCH_ENGINE)
def release(request):
    with turbomind(request.param) as release:
        yield release


@pytest.fixture
def start(release, load):
    gc.collect()
    yield partial(load, backend="lmdeploy", engine="turbomind", device="cuda", dtype="float16")
    assert not release.native.unowned


@pytest.fixture
def fresh_load(release, tmp_path_factory):
    """The tensors that reach the native module when LMDeploy, with no patch, loads this model from files."""

    def fresh_load(module, tp=1):
        patches.revert("lmdeploy")
        return start_alone(models.save(module, tmp_path_factory.mktemp("fresh")), tp=tp).model_comm.tensors()

    return fresh_load


def assert_holds(release, expected):
    [native] = release.native.models
    assert not native.had_company
    torch.testing.assert_close(native.tensors(), expected, rtol=0, atol=0)


def with_tensors_of(base, other, names):
    mixed = copy.deepcopy(base)
    mixed.load_state_dict({name: other.state_dict()[name] for name in names}, strict=False)
    return mixed


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("make", [policy, experts], ids=["dense", "experts"])
def test_every_tensor_is_that_of_a_fresh_load(start, release, fresh_load, tmp_path, make, tp):
    old, new = (copy.deepcopy(make(seed)).half() for seed in (0, 1))
    some = [name for name in new.state_dict() if name.endswith(("1.self_attn.k_proj.weight", "down_proj", NORM))]
    mixed = with_tensors_of(old, new, some)
    expected = {module: fresh_load(module, tp) for module in (old, mixed, new)}
    assert not any(torch.equal(expected[old][name], tensor) for name, tensor in expected[new].items())

    engine = start(models.save(old, tmp_path), devices=[3, 1][:tp])
    assert_holds(release, expected[old])
    engine.update_weights({name: new.state_dict()[name] for name in some}, partial=True)
    assert_holds(release, expected[mixed])
    engine.update_weights(make(1))
    assert_holds(release, expected[new])
    engine.sleep()
    assert not release.native.models
    engine.wake_up()
    assert_holds(release, expected[new])
    oracle.assert_matches(make(1), probe(engine))


def test_checkpoint_with_fused_experts(start, release, tmp_path):
    """The loader renames and slices them. The fake cannot compute this model."""
    name, options = "model.language_model.layers.1.mlp.experts.gate_up_proj", without_vision(release)
    old, new = qwen3_5(0), qwen3_5(1)
    patches.revert("lmdeploy")
    mixed, whole = (
        start_alone(save_fused(module, tmp_path / folder), **options).model_comm.tensors()
        for folder, module in {"mixed": with_tensors_of(old, new, [name]), "new": new}.items()
    )
    engine = start(save_fused(old, tmp_path / "old"), **options)
    engine.update_weights({name: new.state_dict()[name]}, partial=True)
    assert_holds(release, mixed)
    engine.update_weights(new)
    assert_holds(release, whole)


def test_live_module_with_tied_embeddings(start, release, fresh_load):
    make = partial(policy, tie_word_embeddings=True)
    expected = fresh_load(copy.deepcopy(make(1)).half())
    engine = start(make(1))
    assert_holds(release, expected)
    engine.update_weights(make(2))
    oracle.assert_matches(make(2), probe(engine))
    ids = models.random_ids(20)
    scores = oracle.logprobs(make(2), ids[:1], ids[1:]).tolist()
    assert engine.score([ids])[0] == pytest.approx(scores, abs=oracle.TOLERANCE)
    assert loading.probe().endswith("turbomind on cuda: streaming, abort, seeds, score, weight updates, sleep")


def test_peft_checkpoint(start, release, fresh_load, saved, tmp_path):
    adapted = models.with_lora(copy.deepcopy(policy(0)), target_modules=["q_proj", "down_proj"], lora_alpha=16)
    with torch.no_grad():  # so that the order of the merge's sums cannot change how it rounds
        for parameter in (parameter for name, parameter in adapted.named_parameters() if ".lora_" in name):
            parameter.copy_((parameter * 64).round() / 64)
    adapted.peft_config["default"].base_model_name_or_path = saved
    adapted.save_pretrained(tmp_path)
    expected = fresh_load(adapted.merge_and_unload().half())
    start(str(tmp_path))
    assert_holds(release, expected)


def test_sleep_in_every_order(start, release, saved):
    engine = start(saved)
    sleep, wake, seed = engine.sleep, engine.wake_up, 0
    orders = [
        [sleep, sleep, wake],
        [sleep, "update", wake],
        [partial(sleep, 2), "update", sleep, wake],
        [sleep, partial(sleep, 2), sleep, wake, "update"],
        [partial(sleep, 2), wake, "in two parts"],
    ]
    for order in orders:
        is_asleep = False
        for action in order:
            if callable(action):
                action()
                is_asleep = action is not wake
            else:
                seed = seed % 2 + 1
                weights = policy(seed).state_dict()
                if action == "in two parts":
                    engine.update_weights({NORM: weights.pop(NORM)}, partial=True)
                    with pytest.raises(WeightSyncError, match="complete update"):
                        probe(engine)
                engine.update_weights(weights, partial=action == "in two parts")
            assert not (is_asleep and release.native.models)
        oracle.assert_matches(policy(seed), probe(engine))


def test_source_that_fails_half_way_leaves_the_old_weights(start, release, saved):
    engine = start(saved)

    def failing():
        yield from list(policy(1).state_dict().items())[:-1]
        raise OSError("the link is down")

    with pytest.raises(WeightSyncError, match="link is down"):
        engine.update_weights(failing())
    assert [native.has_tuned for native in release.native.models] == [True]  # so it is the first
    oracle.assert_matches(policy(0), probe(engine))
    engine.update_weights({NORM: policy(2).state_dict()[NORM]}, partial=True)
    oracle.assert_matches(with_tensors_of(policy(0), policy(2), [NORM]), probe(engine))


def test_build_that_fails_refuses_requests_until_one_succeeds(start, saved, monkeypatch):
    engine = start(saved)
    with monkeypatch.context() as broken:
        broken.setattr(Model, "create_engine", None)
        with pytest.raises(WeightSyncError):
            engine.update_weights(policy(1))
    with pytest.raises(WeightSyncError, match="complete update"):
        probe(engine)
    engine.update_weights(policy(1))
    engine.sleep()
    with monkeypatch.context() as broken:
        broken.setattr(Model, "create_engine", None)
        with pytest.raises(EngineError, match="could not wake up"):
            engine.wake_up()
    engine.wake_up()
    oracle.assert_matches(policy(1), probe(engine))


def test_request_in_flight_survives_an_update_and_closing_frees_all(start, release, saved):
    engine = start(saved)
    stream = engine.stream(request(), rollout(max_tokens=1000))
    chunks = [next(stream)]
    engine.update_weights(policy(1), in_flight="keep")
    while chunks[-1].choices[0].weight_versions == [0]:
        chunks.append(next(stream))
    stream.close()
    *before, after = (chunk.choices[0] for chunk in chunks)
    prompt = [*request().token_ids, *(choice.token_ids[0] for choice in before)]
    expected = oracle.logprobs(policy(1), prompt, after.token_ids).tolist()
    assert after.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)
    assert_idle(engine)
    engine.close()
    assert not release.native.models


def test_kv_cache_takes_its_share_of_the_device(release, saved, monkeypatch):
    def share(model, memory_share):
        spec = ModelRequest(model, models.smol_tokenizer(), "float16", "cuda", None, None, False, None, memory_share)
        with contextlib.closing(loading.load(spec, engine="turbomind")):
            return next(iter(release.native.models)).config.cache_max_block_count

    monkeypatch.setattr(devices, "free_bytes", lambda device: 4 * weights)
    monkeypatch.setattr(devices, "free_bytes_within", lambda device, share: 4 * weights * share)
    weights = sum(2 * parameter.numel() for parameter in policy(0).parameters())
    assert [share(saved, None), share(policy(0), None), share(policy(0), 1)] == [0.8, 0.3, 0.8]
    assert share(saved, 0.5) == pytest.approx(0.8 / 3)


def test_torchs_cache_is_emptied_on_each_device_before_the_kv_cache_is_sized(start, saved, monkeypatch):
    engine = start(saved, devices=[3, 1])
    assert emptied_before(Model, "create_root", partial(engine.update_weights, policy(1)), monkeypatch) == {1, 3}
    engine.sleep()
    assert emptied_before(Model, "create_engine", engine.wake_up, monkeypatch) == {1, 3}
