"""Real SGLang beside a trainer. An engine is slow to start, so one serves several tests, and the last kills it."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from infer_engines.backends.base import ModelRequest
from infer_engines.backends.external.checkpoint import open_checkpoint
from infer_engines.backends.sglang import loading
from swiftlite import Capability, EngineError, InvalidRequestError, UnsupportedError, WeightSyncError, load_engine
from swiftlite.compat import SglangEngine
from tests.backends.sglang import unchecked
from tests.backends.sglang.target import OPTIONS, SGLANG
from tests.compat.checks import ask, assert_all_calls_agree, assert_runs
from tests.support import models, oracle
from tests.support.engines import PATIENCE, assert_idle, ids_of, probe, request, rollout

CONTEXT = 512


def policy(seed):
    return models.tiny("qwen2", seed, head_dim=16, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def data_loader():
    """A child of ours that has nothing to do with the engine."""
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as process:
        yield process


@pytest.fixture(scope="module")
def engine(data_loader):
    options = {"max_total_tokens": 640, "page_size": 1, "schedule_conservativeness": 0.0, "enable_memory_saver": False}
    with SGLANG.open(policy(0), tokenizer=models.smol_tokenizer(), max_model_len=CONTEXT, **options) as started:
        yield started


def descendants():
    return set(psutil.Process().children(recursive=True))


def assert_all_end(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + PATIENCE
    while left := [*filter(is_alive, processes)]:
        assert time.monotonic() < deadline, left
        time.sleep(0.05)


def test_live_module_then_two_reloads(engine):
    oracle.assert_matches(policy(0), probe(engine))
    for seed in (1, 2):
        oracle.assert_differs(policy(seed), probe(engine))
        engine.update_weights(policy(seed))
        oracle.assert_matches(policy(seed), probe(engine))
    assert not [name for name in sys.modules if name.partition(".")[0] == "sglang"]


def test_prefix_is_reused_until_the_cache_is_flushed(engine):
    def cached():
        return engine.infer([request(200, seed=5)], rollout(n=2))[0].usage.cached_tokens

    assert (cached(), cached()) == (0, 199)
    engine.flush_cache()
    assert cached() == 0


def test_samples_are_the_native_backends_also_when_the_cache_overflows(engine):
    engine.update_weights(model := policy(0))
    requests = [request(30, seed=seed) for seed in range(6)]
    config = rollout(max_tokens=150, frequency_penalty=0.5, logprobs_mode="temperature")
    responses = engine.infer(requests, config)
    assert engine.stats().preemptions > 0
    oracle.assert_matches(model, responses)
    with load_engine(model, tokenizer=models.smol_tokenizer()) as native:
        assert ids_of(responses) == ids_of(native.infer(requests, config))
    assert_idle(engine)


def test_whole_context_can_be_used(engine):
    engine.update_weights(model := policy(0))
    oracle.assert_matches(model, engine.infer([request(CONTEXT - 1)], rollout(max_tokens=1)))
    ids = models.random_ids(CONTEXT)
    assert engine.score([ids])[0] == pytest.approx(oracle.logprobs(model, ids[:1], ids[1:]).tolist(), abs=1e-4)


def test_sleep_needs_the_memory_saver(engine):
    assert Capability.SLEEP not in engine.capabilities
    with pytest.raises(UnsupportedError, match="enable_memory_saver"):
        engine.sleep()


@pytest.mark.parametrize(
    ("method", "name", "cause"),
    [
        (unchecked.write, "model.layers.0.mlp.down_proj.bias", r"no place for model\.layers\.0\.mlp\.down_proj\.bias"),
        (unchecked.write, "nowhere.weight", r"no place for nowhere\.weight"),
        (unchecked.write, "model.norm.weight", "its loader raised"),
        (unchecked.write_unannounced, "model.norm.weight", "begin_weight_update"),
    ],
)
def test_what_sglang_skips_or_only_returns_is_raised(engine, method, name, cause):
    with pytest.raises(WeightSyncError, match=cause):
        engine.core.backend._group.on_any(method, {name: torch.ones(3)})
    engine.update_weights(policy(1))
    oracle.assert_matches(policy(1), probe(engine))


def test_we_and_our_other_child_survive_its_crash(engine, data_loader):
    theirs = descendants() - {psutil.Process(data_loader.pid)}
    [scheduler] = [process for process in theirs if process.name().startswith("sglang::sched")]
    scheduler.suspend()  # so that the request is still open when it dies
    stream = engine.stream(request(), rollout())
    scheduler.parent().send_signal(signal.SIGQUIT)  # as a scheduler does that has met an exception
    scheduler.kill()
    with pytest.raises(EngineError, match="scheduler has died"):
        list(stream)
    assert_all_end(theirs)  # with no call to close, so that a GPU's memory comes back
    for call in (engine.core.check_ready, lambda: probe(engine)):
        with pytest.raises(EngineError, match="scheduler has died"):
            call()
    engine.close()
    assert data_loader.poll() is None


def test_compat_engine_and_our_other_child_survives_its_close(checkpoint, reference, data_loader):
    before = descendants()
    engine = SglangEngine(
        checkpoint, torch_dtype=torch.float32, dp_size=1, context_length=128, engine_kwargs=OPTIONS | {"device": "cpu"}
    )
    with contextlib.closing(engine.engine):
        theirs = descendants() - before
        assert_runs(reference, engine, temperature=0.7)
        assert_all_calls_agree(engine)
        engine.load_weights((trained := models.tiny(seed=1)).state_dict())
        assert_runs(trained, engine, temperature=0.7)
        with pytest.raises(InvalidRequestError, match="is 128"):
            engine.infer([ask("a " * 200)])
    assert len(theirs) >= 2
    assert_all_end(theirs)
    assert data_loader.poll() is None


def test_checkpoint_with_tensors_that_sglang_would_skip_is_refused(tmp_path):
    before = descendants()
    with pytest.raises(UnsupportedError, match=r"no place for model\.layers\.0\.mlp\.down_proj\.bias"):
        SGLANG.open(models.save(models.tiny(mlp_bias=True), tmp_path))
    assert descendants() == before


def test_context_is_cut_to_a_window_that_sglang_lacks_and_to_what_its_pages_hold(tmp_path, caplog):
    model = models.tiny("mistral", sliding_window=200)
    with SGLANG.open(models.save(model, tmp_path), max_total_tokens=160) as engine:
        assert "context of 200 tokens: SGLang would attend past" in caplog.text
        assert engine.max_model_len == 128
        for length in (113, 127):
            responses = engine.infer([request(length)], rollout(max_tokens=128 - length))
            assert responses[0].usage.total_tokens == 128
            oracle.assert_matches(model, responses)


def test_scheduler_that_cannot_start_says_why(tmp_path):
    with pytest.raises(EngineError, match=r"could not start: ValueError: .*activation: gelu"):
        SGLANG.open(models.save(models.tiny(hidden_act="gelu"), tmp_path))


LONGROPE = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 64}


@pytest.mark.parametrize(
    ("rope", "cause"),
    [({"rope_type": "longrope", **LONGROPE}, "max_model_len above 64"), ({"rope_type": "dynamic"}, "'dynamic'")],
)
def test_rotary_embedding_that_sglang_would_scale_differently_is_refused(rope, cause):
    model = models.tiny(rope_parameters={"rope_theta": 1e4, "factor": 64.0} | rope)
    with pytest.raises(UnsupportedError, match=cause):
        loading._load_here(ModelRequest(model, models.smol_tokenizer(), "auto", "cpu", 128, None, False))


@pytest.mark.parametrize("scale", [{"factor": 2.0}, {"factor": 64.0, "attention_factor": 1.0}])
def test_longrope_scale_that_sglang_would_ignore_is_refused(scale):
    model = models.tiny(rope_parameters={"rope_type": "longrope", "rope_theta": 1e4} | LONGROPE | scale)
    with pytest.raises(UnsupportedError, match="attention_factor"):
        loading._load_here(ModelRequest(model, models.smol_tokenizer(), "auto", "cpu", None, None, False))


@pytest.mark.parametrize(
    ("option", "cause"),
    [("context_length", "max_model_len"), ("dp_size", "replicas"), ("enable_lora", "merge"), ("port", "no option")],
)
def test_options_that_it_cannot_honour_are_refused(checkpoint, option, cause):
    with pytest.raises(UnsupportedError, match=cause) as refused:
        SGLANG.open(checkpoint, **{option: 2})
    assert option in str(refused.value)


def test_deterministic_is_sglangs_own_mode_and_needs_an_accelerator(checkpoint, monkeypatch):
    """The GPU is faked, so SGLang is not started."""
    wanted = ModelRequest(checkpoint, None, "float32", "cpu", None, None, False)
    with open_checkpoint(wanted, "sglang") as opened:
        with pytest.raises(UnsupportedError, match=r"deterministic=True.*CPU"):
            loading._server_arguments(opened, wanted, {"deterministic": True})
        monkeypatch.setattr(opened, "device", torch.device("cuda:0"))
        monkeypatch.setattr(loading.devices, "resolve_device", torch.device)
        arguments = loading._server_arguments(opened, wanted, loading._checked({"deterministic": True}))
        assert (arguments["enable_deterministic_inference"], "deterministic" in arguments) == (True, False)
        with pytest.raises(InvalidRequestError, match="enable_deterministic_inference=False"):
            loading._server_arguments(opened, wanted, {"deterministic": True, "enable_deterministic_inference": False})


def test_sglang_does_not_interleave_experts_whatever_the_caller_has_set(tmp_path):
    variables = os.environ | {"SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED": "1"} | loading._variables("cuda", tmp_path)
    program = "from sglang.srt.environ import envs; assert not envs.SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED.get()"
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
