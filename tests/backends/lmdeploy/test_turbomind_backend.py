"""The engine and the backend on TurboMind 0.7.1 to 0.13, under transformers 4.49, against the oracle.

Faked: the native module (fake_turbomind.py) and the GPUs (no_gpu.py).
"""

import copy
import gc
import json
import shutil
import threading
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

from infer_engines.backends.lmdeploy.loading import probe as probe_backend
from swiftlite import (
    BackendUnavailableError,
    Capability,
    EngineError,
    InvalidRequestError,
    RequestConfig,
    UnsupportedError,
    WeightSyncError,
    load_engine,
)
from tests.backends.lmdeploy import releases
from tests.backends.lmdeploy.fake_turbomind import Model
from tests.backends.lmdeploy.on_turbomind import SHAPE, emptied_before, policy, probe, turbomind
from tests.support import models, oracle
from tests.support.engines import assert_idle, ids_of, request, rollout
from tests.support.models import EOS

ENDLESS = rollout(max_tokens=1000)

# Each release that the backend takes, and the ends of the two ways to reload.
EVERY = (*releases.BEFORE_UPDATE_PARAMS[1:], *releases.WITH_UPDATE_PARAMS)
ENDS = ("0.7.1", "0.8.0", "0.9.0", "0.13.0")

on = partial(pytest.mark.parametrize, "release", indirect=True)


@pytest.fixture
def release(request):
    with turbomind(request.param) as release:
        yield release


@pytest.fixture
def start(release, load):
    return partial(load, backend="lmdeploy", device="auto", dtype="float16")


def test_this_is_the_oldest_transformers():
    assert transformers.__version__.startswith("4.49.")


@on(EVERY)
def test_generates_scores_and_reloads(start, saved):
    engine = start(saved)
    config = rollout(n=3, temperature=0.6, top_logprobs=2)
    [response] = engine.infer([request()], config)
    oracle.assert_matches(policy(0), [response], temperature=0.6)
    assert len(set(map(tuple, *ids_of([response])))) == 3
    assert ids_of(engine.infer([request(5), request()], [rollout(), config]))[1:] == ids_of([response])
    [choice, *_] = response.choices
    best = oracle.logits(policy(0), response.prompt_token_ids, choice.token_ids).topk(2).indices.tolist()
    assert [[rival.token_id for rival in entry.top_logprobs] for entry in choice.logprobs.content] == best

    ids = models.random_ids(300)
    expected = oracle.logprobs(policy(0), ids[:7], ids[7:], 0.6).tolist()
    assert engine.score([ids], start=7, temperature=0.6)[0] == pytest.approx(expected, abs=oracle.TOLERANCE)
    [entries] = engine.score([ids[:12]], start=7, top_logprobs=2)
    best = oracle.logits(policy(0), ids[:7], ids[7:12]).topk(2).indices.tolist()
    assert [[rival.token_id for rival in entry.top_logprobs] for entry in entries] == best

    for seed in (1, 2):
        oracle.assert_differs(policy(seed), probe(engine))
        engine.update_weights(policy(seed))
        oracle.assert_matches(policy(seed), probe(engine))


@on(ENDS)
def test_live_module_with_tied_embeddings_on_two_devices(start, release):
    make = partial(policy, dtype=torch.bfloat16, tie_word_embeddings=True)
    devices = [0, 1] if release.version == "0.8.0" else [2, 3]
    engine = start(make(1), device="cuda", dtype="bfloat16", devices=devices)
    oracle.assert_matches(make(1), probe(engine))
    engine.update_weights(make(2))
    oracle.assert_matches(make(2), probe(engine))
    [native] = release.native.models
    assert sorted(native.devices_of_weights) == devices


@on(ENDS)
def test_requests_in_flight_stop_and_survive_updates(start, saved, release):
    threads = set(threading.enumerate())
    engine = start(saved, max_num_seqs=2)
    kept, aborted, queued = (engine.stream(request(70, request_id=name), ENDLESS) for name in "abc")
    chunks = [next(kept)]
    engine.abort("c")
    engine.abort("b")
    assert [list(stream)[-1].choices[0].finish_reason for stream in (aborted, queued)] == ["abort"] * 2

    engine.update_weights(policy(1), in_flight="keep")  # the fake crashes if a request is still running
    while chunks[-1].choices[0].weight_versions == [0]:
        chunks.append(next(kept))
    kept.close()
    *before, after = (chunk.choices[0] for chunk in chunks)
    prompt = [*request(70).token_ids, *(choice.token_ids[0] for choice in before)]
    expected = oracle.logprobs(policy(1), prompt, after.token_ids).tolist()
    assert after.token_logprobs == pytest.approx(expected, abs=oracle.TOLERANCE)
    assert_idle(engine)
    assert not any(native.requests for native in release.native.models)

    running = engine.stream(request(), ENDLESS)
    next(running)
    engine.close()
    gc.collect()
    assert not release.native.models
    assert not [thread for thread in set(threading.enumerate()) - threads if thread.name.startswith("swiftlite")]


@on(ENDS)
def test_half_done_and_partial_updates(start, saved):
    engine = start(saved)
    weights = policy(1).state_dict()
    with pytest.raises(WeightSyncError, match=r"whole model.*partial=True.*embed_tokens"):
        engine.update_weights({"lm_head.weight": weights["lm_head.weight"]}, partial=True)
    oracle.assert_matches(policy(0), probe(engine))

    def failing():
        yield from list(weights.items())[:-1]
        raise OSError("the link is down")

    with pytest.raises(WeightSyncError, match="link is down"):
        engine.update_weights(failing())
    with pytest.raises(WeightSyncError, match="complete"):
        probe(engine)
    engine.update_weights(policy(2))
    oracle.assert_matches(policy(2), probe(engine))


@on(["0.10.0", "0.13.0"])
def test_sleep_in_every_order(start, saved, release):
    engine = start(saved)
    sleep, wake = engine.sleep, engine.wake_up
    orders = [
        [sleep, "update", wake],
        ["update", sleep, sleep, wake],
        [partial(sleep, 2), "update", sleep, wake],
        [sleep, partial(sleep, 2), sleep, wake, "update"],
        [partial(sleep, 2), wake, sleep, "update", "update", wake],
    ]
    for seed, order in enumerate(orders, 1):
        is_asleep = False
        for action in order:
            engine.update_weights(policy(seed)) if action == "update" else action()
            is_asleep = action is not wake and (is_asleep or action != "update")
            if is_asleep:  # so an update did not bring the cache back
                assert [(0, "kv_cache") in native.asleep for native in release.native.models] == [True]
        oracle.assert_matches(policy(seed), probe(engine))


@on(["0.13.0"])
def test_torchs_cache_is_emptied_on_each_device_before_a_rebuild(start, saved, monkeypatch):
    engine = start(saved, devices=[3, 1])
    assert emptied_before(Model, "create_weights", partial(engine.update_weights, policy(1)), monkeypatch) == {1, 3}
    engine.sleep()
    assert emptied_before(Model, "wakeup", engine.wake_up, monkeypatch) == {1, 3}


@on(["0.7.1", "0.13.0"])
def test_eos_is_kept_and_lmdeploys_defaults_do_not_show(start, saved, monkeypatch):
    engine = start(saved)
    [response] = engine.infer([request()], RequestConfig(temperature=1.0, seed=0, max_tokens=40, logprobs=True))
    oracle.assert_matches(policy(0), [response])  # so neither temperature=0.8 nor top_k=50

    monkeypatch.setattr(models, "tiny", partial(models.tiny, **SHAPE))
    engine = start(models.scripted([100, 101, EOS, 102, 103]), device="cuda")
    answers = [
        engine.infer([{"token_ids": [100]}], RequestConfig(max_tokens=4, **settings))[0].choices[0]
        for settings in ({}, {"ignore_eos": True}, {"min_tokens": 4})
    ]
    assert [(answer.token_ids, answer.finish_reason) for answer in answers[:2]] == [
        ([101, EOS], "stop"),
        ([101, EOS, 102, 103], "length"),
    ]
    assert EOS not in answers[2].token_ids


@on(["0.7.1", "0.13.0"])
def test_padding_of_the_vocabulary_is_never_sampled(start):
    real = len(models.smol_tokenizer())
    model = copy.deepcopy(policy(0, vocab_size=real + 64))
    with torch.no_grad():
        model.lm_head.weight[real:] *= 4
    assert oracle.logits(model, request().token_ids, [0]).argmax() >= real
    sampled, greedy = start(model, device="cuda").infer(
        [request()] * 2, [rollout(n=2, max_tokens=4), RequestConfig(max_tokens=4)]
    )
    assert max(max(answer) for answers in ids_of([sampled, greedy]) for answer in answers) < real
    assert len(greedy.choices[0].token_ids) == 4
    oracle.assert_matches(model, [sampled])


@on(["0.13.0"])
def test_settings_that_turbomind_cannot_honour_are_refused_by_name(start, saved):
    engine = start(saved)
    refused = {
        "presence_penalty": rollout(presence_penalty=0.5),
        "frequency_penalty": rollout(frequency_penalty=0.5),
        "logit_bias.*pytorch": rollout(logit_bias={5: 1}),
        "return_sampling_mask.*pytorch": rollout(top_k=5, return_sampling_mask=True),
        "temperature above 2": rollout(temperature=2.5),
        "top_k above": rollout(top_k=2000),
        "stop_token_ids": rollout(stop_token_ids=list(range(33))),
        "logprobs at temperature 0": rollout(temperature=0),
        "logprobs_mode='raw' with temperature": rollout(temperature=0.5, logprobs_mode="raw"),
        "logprobs_mode='temperature' with top_k": rollout(top_k=5),
    }
    for option, config in refused.items():
        with pytest.raises(UnsupportedError, match=f"lmdeploy.*{option}"):
            engine.infer([request()], config)


@on(["0.9.0"])
def test_options_and_limits(start, saved, release, tmp_path):
    refused = [
        (UnsupportedError, "lmdeploy.*enable_prefix_caching", {"enable_prefix_caching": True}),
        (UnsupportedError, "lmdeploy.*'eager_mode'", {"eager_mode": True}),
        (UnsupportedError, "lmdeploy.*session_len.*max_model_len", {"session_len": 64}),
        (UnsupportedError, "lmdeploy.*dtype=float32", {"dtype": "float32"}),
        (UnsupportedError, "lmdeploy.*device=cpu", {"device": "cpu"}),
        (InvalidRequestError, "cache_max_entry_count", {"cache_max_entry_count": -1}),
        (InvalidRequestError, "tp=2.*devices", {"tp": 2, "devices": [1]}),
        (InvalidRequestError, "different device", {"devices": [1, 1]}),
        (InvalidRequestError, "not the first of devices", {"device": "cuda:1", "devices": [2]}),
        (InvalidRequestError, "engine must be one of", {"engine": "turbo"}),
        (BackendUnavailableError, "cuda:4", {"device": "cuda:3", "tp": 2}),
        (BackendUnavailableError, r'engine="pytorch".*0\.9\.0.*>=0\.14', {"engine": "pytorch"}),
    ]
    for kind, message, options in refused:
        with pytest.raises(kind, match=message):
            start(saved, **options)
    assert not release.native.models

    engine = start(saved, device="cuda:2", cache_max_entry_count=0.25)
    [native] = release.native.models
    assert (native.devices_of_weights, native.engine_config["cache_max_entry_count"]) == ({2}, 0.25)
    assert Capability.SLEEP not in engine.capabilities
    with pytest.raises(UnsupportedError, match=r"sleeps in lmdeploy>=0\.10"):
        engine.sleep()
    assert probe_backend() == "turbomind on cuda: streaming, abort, seeds, score, weight updates"

    config = Path(models.save(policy(0), tmp_path), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"auto_map": {"AutoConfig": "absent.Config"}}))
    with pytest.raises(UnsupportedError, match="trust_remote_code=True"):
        start(str(tmp_path))


@on(["0.8.0"])
def test_devices_that_0_8_cannot_take(start, saved):
    with pytest.raises(UnsupportedError, match=r"lmdeploy.*devices.*CUDA_VISIBLE_DEVICES"):
        start(saved, device="cuda:1")


@on(["0.13.0"])
def test_native_failure_reaches_the_caller(start, saved, release, monkeypatch):
    engine = start(saved)
    [native] = release.native.models
    with monkeypatch.context() as broken:
        broken.setattr(native, "logits", None)
        with pytest.raises(EngineError, match="INTERNAL_ENGINE_ERROR"):
            probe(engine)
    oracle.assert_matches(policy(0), probe(engine))


def test_release_that_can_hang_is_refused(saved):
    with releases.installed("0.7.0.post2"), pytest.raises(BackendUnavailableError, match=r">=0\.7\.1.*0\.7\.0\.post2"):
        load_engine(saved, "lmdeploy")


@on(["0.9.0", "0.13.0"])
def test_reloads_after_its_checkpoint_has_been_removed(start, tmp_path):
    engine = start(models.save(policy(0), tmp_path))
    shutil.rmtree(tmp_path)
    engine.update_weights(policy(1))
    oracle.assert_matches(policy(1), probe(engine))


@on(["0.10.2"])
def test_model_that_it_would_compute_differently_is_refused(start):
    as_transformers_5_saves_it = copy.deepcopy(policy(0))
    as_transformers_5_saves_it.config.rope_parameters = {"rope_type": "default", "rope_theta": 5e5}
    for cause, model in {"rope_parameters": as_transformers_5_saves_it, "mlp_bias": policy(0, mlp_bias=True)}.items():
        with pytest.raises(UnsupportedError, match=f"lmdeploy.*{cause}"):
            start(model, device="cuda")
    oracle.assert_matches(policy(0, rope_theta=5e5), probe(start(policy(0, rope_theta=5e5), device="cuda")))


@on(["0.13.0"])
def test_context_ends_at_a_sliding_window_which_it_lacks(start):
    assert start(policy(0, model_type="mistral", sliding_window=80), device="cuda").max_model_len == 80


@pytest.mark.parametrize(("release", "needed"), [("0.9.0", 64), ("0.10.0", 256)], indirect=["release"])
def test_yarn_that_it_would_scale_differently_is_refused(start, needed):
    model = copy.deepcopy(policy(0))
    model.config.rope_scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    with pytest.raises(UnsupportedError, match=f"YaRN.*set that to {needed}"):
        start(model, device="cuda")
