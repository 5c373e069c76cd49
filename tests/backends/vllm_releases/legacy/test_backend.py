"""What the conformance suite does not show of our backend on vLLM 0.7.3. `target.py` says what is real."""

import os
import random
import threading

import pytest
import torch

from infer_engines.backends.vllm import legacy
from swiftlite import AdapterRequest, Capability, RequestConfig, UnsupportedError, load_engine
from tests.backends.distributed.conftest import torchrun  # noqa: F401
from tests.backends.vllm.checks import assert_follows
from tests.backends.vllm_releases.legacy.target import OPTIONS, WORKER
from tests.support import models, oracle
from tests.support.engines import ENDLESS, assert_idle, ids_of, probe, request, rollout


@pytest.fixture
def start(load):
    return lambda model, **options: load(model, "vllm", **OPTIONS | options)


@pytest.fixture(scope="module")
def model():
    return models.small()


@pytest.fixture
def caching(start, model):
    return start(model, enable_prefix_caching=True, worker_cls=WORKER)


def test_two_reloads_in_a_row_past_the_prefix_cache(caching, model):
    assert_follows(caching, models.small(seed=1), models.small(seed=2))


def test_dynamic_rotary_embedding_which_it_would_always_scale_is_refused(start):
    with pytest.raises(UnsupportedError, match=f"'dynamic'.*up to {models.CONTEXT} tokens"):
        start(models.small(rope_parameters={"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}))


def test_a_request_kept_in_flight_reads_its_tokens_again(caching, model):
    trained = models.small(seed=1)
    stream = caching.stream(request(50), ENDLESS)
    choices = [next(stream).choices[0]]
    caching.update_weights(trained, in_flight="keep", version=7)
    while choices[-1].weight_versions != [7]:
        choices.append(next(stream).choices[0])
    oracle.assert_matches(trained, probe(caching))
    stream.close()
    ids = [token_id for choice in choices for token_id in choice.token_ids]
    expected = oracle.logprobs(trained, request(50).token_ids, ids)[-1].item()
    assert choices[-1].token_logprobs == pytest.approx([expected], abs=oracle.TOLERANCE)


def test_a_waiting_request_forgets_its_cache_hits_at_a_reload(start, model):
    engine, trained = start(model, enable_prefix_caching=True, max_num_seqs=1), models.small(seed=1)
    driver = engine.core.backend._driver
    probe(engine)
    prompt = {"prompt_token_ids": request(50).token_ids}
    for name in "ab":
        driver.add(name, prompt, {"max_tokens": 2, "temperature": 0, "logprobs": 0}, None)
    driver.step()  # which finds the prompt of b in the cache, and no room for it
    driver.abort(["a"])
    engine.update_weights(trained)
    [result] = driver.step()
    driver.abort(["b"])
    [(token_id, entry)] = result.outputs[0].logprobs[0].items()
    expected = oracle.logprobs(trained, request(50).token_ids, [token_id]).item()
    assert (result.num_cached_tokens, entry.logprob) == (0, pytest.approx(expected, abs=oracle.TOLERANCE))


def test_a_preempted_request_gets_the_tokens_of_an_unbroken_one(start):
    flat = models.small()
    torch.nn.init.zeros_(flat.lm_head.weight)  # so the noise alone picks each token
    engine = start(flat, max_model_len=64, num_gpu_blocks_override=5)
    [response] = engine.infer([request(10)], rollout(n=2, max_tokens=50))
    assert engine.core.backend._driver._scheduler.num_cumulative_preemption
    assert ids_of([response]) == ids_of(start(flat).infer([request(10)], rollout(n=2, max_tokens=50)))


def test_a_cached_prompt_is_scored_whole(caching, model):
    ids = request(50).token_ids
    probe(caching)
    expected = pytest.approx(oracle.logprobs(model, ids[:1], ids[1:]).tolist(), abs=oracle.TOLERANCE)
    assert caching.score([ids]) + caching.score([ids]) == [expected] * 2


@pytest.mark.parametrize("level", [1, 2])
def test_sleep_empties_the_prefix_cache_and_keeps_the_rotary_table(caching, model, level):
    probe(caching)
    caching.sleep(level)
    caching.wake_up()
    if level == 2:
        caching.update_weights(model)
    oracle.assert_matches(model, probe(caching))


def test_the_base_model_beside_an_adapter_that_fills_the_slots(start, model):
    engine = start(model, enable_lora=True, max_loras=1)
    for name, seed in [("a", 1), ("b", 2)]:
        policy = models.with_lora(models.small(), seed)
        engine.update_weights(policy, adapter=name)
        oracle.assert_matches(policy, probe(engine, name))
    for name in "ab":
        probe(engine, name)
        oracle.assert_matches(model, probe(engine))


def test_an_adapter_that_moves_to_another_slot(start, model):
    def first_token(name):
        return engine.infer([request()], rollout(max_tokens=1), adapter_request=AdapterRequest(name))

    engine, policies = start(model, enable_lora=True), [models.with_lora(models.small(), seed) for seed in range(3)]
    engine.update_weights(policies[0], adapter="a")
    engine.update_weights(policies[1], adapter="b")
    first_token("a")
    first_token("b")
    engine.update_weights(policies[2], adapter="b")
    oracle.assert_matches(policies[2], first_token("b"))


def test_min_tokens_and_suppressed_tokens(start, tmp_path):
    script = [100, 101, 102, models.EOS]
    prompt, model = {"token_ids": script[:1]}, models.scripted(script)
    engine = start(models.save(model, tmp_path, suppress_tokens=[555]))
    assert ids_of(engine.infer([prompt], RequestConfig(max_tokens=6))) == [[script[1:]]]
    [[longer]] = ids_of(engine.infer([prompt], RequestConfig(min_tokens=6, max_tokens=6)))
    assert (longer[:2], len(longer), models.EOS in longer) == (script[1:3], 6, False)

    engine.update_weights(models.scripted([100, 555]))
    assert ids_of(engine.infer([prompt], rollout(max_tokens=1))) == [[[555]]]
    assert ids_of(engine.infer([prompt], RequestConfig(max_tokens=1))) != [[[555]]]


def test_settings_that_it_cannot_honour(start, model):
    engine = start(model)
    with pytest.raises(UnsupportedError, match=r"vllm.*0\.7\.3.*logprobs_mode='raw' with temperature=0\.7"):
        engine.infer([request()], rollout(temperature=0.7, logprobs_mode="raw"))
    with pytest.raises(UnsupportedError, match=r"vllm.*0\.7\.3.*repetition_penalty above 2"):
        engine.infer([request()], RequestConfig(repetition_penalty=2.5))
    oracle.assert_matches(model, engine.infer([request()], rollout(logprobs_mode="raw")))
    assert Capability.SLEEP not in engine.capabilities
    assert_idle(engine)


@pytest.mark.parametrize(
    "options",
    [
        {"logprobs_mode": "raw_logprobs"},
        {"kv_cache_memory_bytes": 1 << 20},
        {"tensor_parallel_size": 2},
        {"pipeline_parallel_size": 2},
        {"distributed_executor_backend": "mp"},
        {"num_scheduler_steps": 4},
        {"preemption_mode": "swap"},
        {"enable_lora": True, "enable_prefix_caching": True},
        {"dtype": "float16", "enable_prefix_caching": True},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_it_cannot_take(start, checkpoint, options):
    with pytest.raises(UnsupportedError, match=f"vllm.*{next(iter(options))}"):
        start(checkpoint, **options)


@pytest.mark.parametrize("variable", ["VLLM_USE_V1", "VLLM_USE_FLASHINFER_SAMPLER"])
def test_variables_that_it_cannot_take(start, checkpoint, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(UnsupportedError, match=variable):
        start(checkpoint)


def test_weights_that_it_has_repacked_are_not_updated(start, checkpoint, reference, monkeypatch):
    monkeypatch.setattr(legacy, "has_packed_experts", lambda worker: True)  # packing them needs IPEX
    with pytest.raises(UnsupportedError, match=r"0\.7\.3 repacks experts"):
        start(checkpoint).update_weights(reference)


def test_it_leaves_the_process_as_it_was(checkpoint, monkeypatch):
    def state():
        threads = {thread for thread in threading.enumerate() if "tqdm" not in type(thread).__module__}
        return random.getstate(), torch.get_rng_state().tolist(), threads, os.environ.get("OMP_NUM_THREADS")

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = state()
    with load_engine(checkpoint, "vllm", dtype="float32", **OPTIONS) as engine:
        probe(engine)
    assert state() == before
    assert not torch.distributed.is_initialized()


def test_under_torchrun(torchrun):  # noqa: F811
    code, output = torchrun("-m", "tests.backends.vllm_releases.legacy.ranks")
    assert code == 0, output
