"""The compiled kernels and real graphs, on the device. The oracle runs on the CPU."""

import copy
import warnings
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.workloads import save_random_model
from infer_engines import devices
from infer_engines.backends.native.attention.kv_cache import LayerShape
from infer_engines.backends.native.cpu.kernels import Kernels
from infer_engines.backends.native.cpu.sampling import CpuSampling
from infer_engines.backends.native.window import FULL, Window
from tests.gpu.monitor import DEVICE, counts
from tests.gpu.support import SHAPES, generate
from tests.gpu.target import FAST
from tests.native.test_architectures import ARCHITECTURES, family
from tests.native.test_sinks_and_chunks import shift_sinks_, with_sinks
from tests.support import models, oracle, sampling
from tests.support.architectures import tiny_of
from tests.support.attention import assert_attends
from tests.support.engines import probe, request, rollout
from tests.support.routing import assert_recorded
from tests.support.shared_prefixes import MIXED, assert_step, group, tree


def kernel_for(dtype):
    if DEVICE == "cpu":
        return Kernels(dtype).attend
    from infer_engines.backends.native.cuda.attention import attend

    return attend


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("window", [FULL, Window(sliding=23), Window(chunk=35)])
@pytest.mark.parametrize(
    ("sizes", "softcap", "has_sinks"), [((16, 8, 128, 128), None, False), ((7, 1, 80, 80), 1.5, True)]
)
def test_attention(sizes, softcap, has_sinks, window, dtype):
    assert_attends(kernel_for(dtype), LayerShape(*sizes, dtype, softcap, has_sinks), window, length=700, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("branches", "window"),
    [
        (MIXED, FULL),
        (MIXED, Window(sliding=600)),
        ([16_000] * 2, FULL),
        ([(1000, *[group(1700, 2000)] * 3)], FULL),
        ([(64, *[group(128, 130)] * 130)], FULL),  # more tiles than the plan looks at together
    ],
)
def test_splits_and_shared_prefixes(branches, window, dtype):
    shape = LayerShape(8, 2, 128, 128, dtype, has_sinks=True)
    assert_step(kernel_for(dtype), shape, tree(*branches), window, DEVICE, through_kernel=True)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_sampling(has_kernels):
    if not has_kernels:
        kernels = None
    elif DEVICE == "cpu":
        kernels = CpuSampling(Kernels(torch.bfloat16))
    else:
        from infer_engines.backends.native.cuda.sampling import TritonSampling

        kernels = TritonSampling()
    for check in (sampling.assert_seeded_tokens, sampling.assert_keeps_ties, sampling.assert_bad_rows_fail_alone):
        check(kernels, DEVICE)
    sampling.assert_follows_float64(kernels, torch.bfloat16, DEVICE)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "gemma2", "gpt2"])
def test_trainers_tensors_through_steps_and_sleep(load, model_type):
    def make(seed):
        model = models.small(model_type, seed, **ARCHITECTURES[model_type])
        model.set_attn_implementation("eager")  # in transformers 5.17, Gemma 2's SDPA leaves out the soft cap
        return model

    model = make(0)
    engine = load(trainer := copy.deepcopy(model).to(DEVICE), share_weights=True, **FAST)
    for seed in (1, 2):
        oracle.assert_matches(model, engine.infer(family(), rollout(n=3, max_tokens=20)))
        engine.sleep()
        model = make(seed)
        trainer.load_state_dict(model.state_dict())
        engine.wake_up()
    oracle.assert_matches(model, probe(engine))


def test_sinks_follow_the_trainer(load):
    model = with_sinks()
    engine = load(trainer := copy.deepcopy(model).to(DEVICE), share_weights=True, **FAST)
    for _ in range(2):
        oracle.assert_matches(model, engine.infer(family(), rollout(n=3, max_tokens=20)))
        trainer.load_state_dict(shift_sinks_(model).state_dict())


@pytest.mark.parametrize(
    ("model_type", "has_experts"),
    [("qwen3_5", False), ("falcon_h1", False), ("gpt_oss", True), ("qwen3_moe", True)],
)
def test_states_sinks_and_experts_through_an_update_and_sleep(load, caplog, model_type, has_experts):
    engine = load(model := tiny_of(model_type), share_weights=False, **FAST)
    # They share a prefix, and end at different steps, so that graphs are padded and states change rows.
    requests, configs = (
        [request(70), request(40), request(5, seed=1)],
        [rollout(n=n, max_tokens=3 * n, return_routed_experts=has_experts) for n in (3, 1, 2)],
    )
    launches = counts["delta_rule_launches"]
    for seed in (1, 2):
        responses, replays = generate(engine, requests, configs)
        oracle.assert_matches(model, responses)
        assert replays == 8
        if has_experts:
            assert_recorded(model, responses)
        engine.update_weights(model := tiny_of(model_type, seed))
        engine.sleep()
        engine.wake_up()
    if model_type == "qwen3_5" and (DEVICE == "cpu" or not find_spec("fla")):
        assert counts["delta_rule_launches"] > launches
        assert "has no kernel" not in caplog.text  # the launches of a decode step are in its graph, and not counted


def test_model_of_a_real_size(load, tmp_path):
    save_random_model(str(tmp_path), **SHAPES["0.6B"])
    engine = load(str(tmp_path), max_model_len=512, max_num_seqs=4, **FAST)
    responses = engine.infer([request(300)], rollout(n=3))
    oracle.assert_matches(AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), responses)


@pytest.fixture
def downloaded(monkeypatch):
    """The list to which each wait for a download adds its tensor."""
    tensors, wait = [], devices.Download.wait
    monkeypatch.setattr(devices.Download, "wait", lambda self: tensors.append(wait(self)) or tensors[-1])
    return tensors


@pytest.fixture
def warnings_of_waits(monkeypatch, downloaded):
    """Has each wait for a whole stream warn. On a CPU, reading any but a downloaded tensor stands in for one."""

    def tolist(tensor, read=torch.Tensor.tolist):
        if not any(tensor is each for each in downloaded):
            warnings.warn("called a synchronizing operation", stacklevel=2)
        return read(tensor)

    if DEVICE == "cpu":
        yield lambda: monkeypatch.setattr(torch.Tensor, "tolist", tolist)
    else:
        yield lambda: torch.cuda.set_sync_debug_mode("warn")
        torch.cuda.set_sync_debug_mode("default")


def test_step_waits_only_for_its_download(load, warnings_of_waits, downloaded):
    engine = load(models.small(), share_weights=False, overlap=True, **FAST)

    def waits(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.infer([request()], rollout(n=4, max_tokens=steps, temperature=0.7, top_p=0.9))
        return sum("synchronizing" in str(warning.message) for warning in caught)

    waits(2)  # the capture
    warnings_of_waits()
    downloaded.clear()
    assert waits(15) == waits(5)
    assert len(downloaded) == 15 + 5
