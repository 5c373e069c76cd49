"""The patch for TurboMind from 0.14, on LMDeploy's real loader and builders, with no swiftlite engine.

Faked: the native module (fake_module_tree.py) and the GPUs (no_gpu.py).
"""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save

from infer_engines.patching import patches
from tests.backends.lmdeploy import releases
from tests.backends.lmdeploy.fake_module_tree import Model
from tests.backends.lmdeploy.on_turbomind import (
    experts,
    gap_to,
    policy,
    qwen3_5,
    save_fused,
    start_alone,
    turbomind,
    without_vision,
)
from tests.support import models
from tests.support.oracle import TOLERANCE

NORM = "model.norm.weight"


@pytest.fixture(scope="module", params=releases.WITH_PYTORCH_ENGINE)
def release(request):
    with turbomind(request.param) as release:
        yield release


@pytest.fixture
def start(release):
    started = []
    with patches.applied("turbomind-rebuilds"):
        yield lambda path, **fields: started.append(start_alone(path, **fields)) or started[-1]
        for model in started:
            model.close()
    assert not release.native.unowned


def assert_serves(model, module, instance=None):
    assert gap_to(module, instance or model.create_instance()) < TOLERANCE


def send(model, tensors, finished=True):
    from lmdeploy.serve.openai.protocol import UpdateParamsRequest

    model.update_params(UpdateParamsRequest(serialized_named_tensors=tensors, finished=finished))


def test_without_it_nothing_reloads_or_sleeps(release, saved):
    model = start_alone(saved, empty_init=True)
    with pytest.raises(AttributeError, match="_update_params_que"):
        send(model, policy(1).state_dict())
    model.close()


@pytest.mark.parametrize("fields", [{"empty_init": True}, {"tp": 2, "devices": [3, 1]}], ids=["empty", "two devices"])
def test_every_round_frees_the_old_model_and_renews_instances(start, release, saved, fields):
    model = start(saved, **fields)
    instance = model.create_instance()  # a pipeline keeps its instances
    tuned = [native.has_tuned for native in release.native.models]
    for seed in (1, 2):
        for name, tensor in policy(seed).state_dict().items():
            send(model, {name: (reused := tensor.clone())}, finished=False)
            reused.zero_()
        send(model, {})
        assert_serves(model, policy(seed), instance)
        assert [(native.had_company, native.config.devices) for native in release.native.models] == [
            (False, fields.get("devices", [0]))
        ]
        tuned.append(model.model_comm.has_tuned)
    assert tuned == ([False, True, False] if "empty_init" in fields else [True, False, False])
    assert not {"TM_GEMM_IMPORT", "TM_GEMM_EXPORT"} & os.environ.keys()


def test_users_own_gemm_file_is_left_alone(start, saved, tmp_path, monkeypatch):
    monkeypatch.setenv("TM_GEMM_EXPORT", str(tmp_path / "tuned"))
    start(saved)
    assert Path(os.environ["TM_GEMM_EXPORT"]).exists()


def test_bad_update_leaves_the_old_model(start, saved):
    model = start(saved)
    native, weights = model.model_comm, policy(1).state_dict()
    rest = {name: tensor for name, tensor in weights.items() if name != NORM}
    refused = [
        (ValueError, f"left out {NORM}", rest, {}),
        (ValueError, rf"{NORM} has the shape \(3,\)", rest | {NORM: torch.ones(3)}, {}),
        (ValueError, rf"{NORM} has the shape \(3,\)", {NORM: torch.ones(3)}, {"partial": True}),
        (ValueError, "not loaded with norm.weight", {"norm.weight": weights[NORM]}, {"partial": True}),
        (TypeError, f"{NORM} must be a tensor", rest | {NORM: [1.0]}, {}),
        (ValueError, "no tensors", {}, {}),
    ]
    for kind, message, tensors, options in refused:
        with pytest.raises(kind, match=message):
            model.load_weights(tensors, **options)
    model.load_weights(rest, finished=False)
    assert_serves(model, policy(0))
    model.abandon_update()
    with pytest.raises(ValueError, match=r"left out lm_head\.weight"):
        model.load_weights({NORM: weights[NORM]})
    assert model.model_comm is native


def test_fused_experts_are_refused_and_a_checkpoints_are_taken(start, tmp_path):
    model = start(models.save(experts(0), tmp_path / "old"))
    with pytest.raises(ValueError, match=r"left out .*experts\.0\.down_proj"):
        model.load_weights(experts(1).state_dict())
    model.load_weights(load_file(Path(models.save(experts(1), tmp_path / "new"), "model.safetensors")))
    assert_serves(model, experts(1))


def test_other_names_that_the_loader_knows_need_strict_false(start, release, tmp_path):
    model = start(models.save(qwen3_5(0), tmp_path / "apart"), **without_vision(release))
    with pytest.raises(ValueError, match=r"left out .*experts\.0\.down_proj"):
        model.load_weights(qwen3_5(1).state_dict())
    model.load_weights(qwen3_5(1).state_dict(), strict=False)
    fresh = start(save_fused(qwen3_5(1), tmp_path / "fused"), **without_vision(release))
    torch.testing.assert_close(model.model_comm.tensors(), fresh.model_comm.tensors(), rtol=0, atol=0)


def test_build_that_fails_is_freed_and_waking_brings_the_old_weights_back(start, release, saved, monkeypatch):
    model = start(saved)

    def out_of_memory(*_):
        raise MemoryError

    with monkeypatch.context() as broken:
        broken.setattr(Model, "create_engine", out_of_memory)
        with pytest.raises(MemoryError) as kept:
            model.load_weights(policy(1).state_dict())
    assert kept.traceback
    assert not release.native.models
    with pytest.raises(RuntimeError, match="has no weights"):
        assert_serves(model, policy(0))
    model.wakeup()
    assert_serves(model, policy(0))


def test_sleep_as_lmdeploys_server_calls_it(start, release, saved):
    model = start(saved)
    instance = model.create_instance()
    for level, seed in [(1, 0), (2, 1), (1, 1)]:
        asyncio.run(model.sleep(level))
        model.wakeup(["weights"])
        if level == 2:
            send(model, policy(seed).state_dict())
        assert not release.native.models
        assert model.get_schedule_metrics().scheduler_tick == 0
        asyncio.run(model.create_instance().async_cancel(1))
        asyncio.run(instance.async_end(1))
        model.wakeup(["kv_cache"])
        assert model.get_schedule_metrics().scheduler_tick == 1
        assert_serves(model, policy(seed), instance)


def test_running_request_stops_an_update_and_delays_a_sleep(start, release, saved):
    from lmdeploy.messages import GenerationConfig

    model = start(saved)

    async def run():
        instance, config = model.create_instance(), GenerationConfig(max_new_tokens=1000, random_seed=0)
        outputs = instance.async_stream_infer(1, [5, 6], gen_config=config, stream_output=True)
        await anext(outputs)
        with pytest.raises(RuntimeError, match="still runs 1 requests"):
            model.load_weights(policy(1).state_dict())
        asleep = asyncio.create_task(model.sleep())
        await asyncio.sleep(0)
        assert release.native.models
        await outputs.aclose()
        await asleep

    asyncio.run(run())
    assert not release.native.models
    model.wakeup()
    assert_serves(model, policy(0))


def test_checkpoint_may_be_removed(start, tmp_path):
    model = start(models.save(policy(0), tmp_path))
    shutil.rmtree(tmp_path)
    asyncio.run(model.sleep(1))
    model.wakeup()
    assert_serves(model, policy(0))


def test_checkpoint_that_was_written_over_is_not_read(start, tmp_path):
    file = Path(models.save(policy(0), tmp_path), "model.safetensors")
    os.utime(file, (0, 0))
    model = start(str(tmp_path))
    file.write_bytes(save({name: tensor + 1 for name, tensor in load_file(file).items()}, {"format": "pt"}))
    with pytest.raises(RuntimeError, match="written over"):
        asyncio.run(model.sleep(1))
    with pytest.raises(RuntimeError, match="written over"):
        model.load_weights({NORM: torch.ones(256)}, partial=True)
    assert_serves(model, policy(0))
    model.load_weights(policy(1).state_dict())
    asyncio.run(model.sleep(1))
    model.wakeup()
    assert_serves(model, policy(1))


def test_pipeline_as_the_docs_show_it(start, tmp_path):
    import lmdeploy

    def assert_continues_as(module):
        [response] = pipe(["Name a prime."], lmdeploy.GenerationConfig(max_new_tokens=1, output_logits="generation"))
        prompt = pipe.async_engine.chat_template.messages2prompt([{"role": "user", "content": "Name a prime."}])
        expected = module(torch.tensor([models.encode(prompt)])).logits[0, -1]
        assert (response.logits[0] - expected).abs().max() < TOLERANCE

    first, second = (policy(seed, vocab_size=len(models.smol_tokenizer())) for seed in (0, 1))
    config = lmdeploy.TurbomindEngineConfig(dtype="float16", max_batch_size=2)
    with lmdeploy.pipeline(models.save(first, tmp_path), backend_config=config) as pipe:
        assert_continues_as(first)
        pipe.async_engine.engine.load_weights(second.state_dict())
        assert_continues_as(second)
