"""The engines' constructors, adapters and weights."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from swiftlite import InvalidRequestError, UnsupportedError, WeightSyncError
from swiftlite.compat import (
    AdapterRequest,
    LmdeployEngine,
    PtEngine,
    RequestConfig,
    SglangEngine,
    TransformersEngine,
    VllmEngine,
    get_template,
)
from tests.compat.checks import ask, assert_runs
from tests.support import models
from tests.support.ms_swift import QLORA, quantised, save_adapter

ON_CPU = {"torch_dtype": torch.float32, "device_map": {"": "cpu"}}


def test_adapter_request_is_for_one_call(engine, reference, adapter):
    model, folder = adapter
    assert_runs(model, engine, adapter_request=AdapterRequest("sft", folder))
    assert_runs(reference, engine)


def test_adapters_are_the_default_and_bring_their_saved_prompt(checkpoint, adapter, tmp_path):
    model, folder = adapter
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "args.json").write_text(json.dumps({"template": "default", "system": "Be brief.", "seed": 1}))
    engine = PtEngine(checkpoint, adapters=[str(tmp_path)], model_type="llama", use_hf=False, revision=None, **ON_CPU)
    prompt = engine.tokenizer.decode(assert_runs(model, engine).prompt_token_ids)
    assert prompt == "Be brief.\n\n### Human:\nName a river.\n\n### Assistant:\n"


@pytest.mark.parametrize(
    ("saved", "named"),
    [
        ('{"template": "glm4"}', "glm4"),
        ('{"template": "qwen", "task_type": "seq_cls"}', "seq_cls"),
    ],
)
def test_saved_arguments_that_cannot_be_followed(tmp_path, saved, named):
    Path(tmp_path, "args.json").write_text(saved)
    with pytest.raises(UnsupportedError, match=named):
        TransformersEngine(tmp_path)


def test_a_wrong_adapter_fails_at_the_start(reference, tmp_path):
    with pytest.raises(WeightSyncError, match="no adapter folder"):
        TransformersEngine(reference, template=get_template(models.smol_tokenizer()), adapters=str(tmp_path / "none"))


def test_live_module_is_followed_and_load_weights_leaves_it_alone(reference):
    model = models.tiny(seed=1)
    engine = TransformersEngine(model, template=get_template(models.smol_tokenizer()), max_batch_size=1)
    assert len(engine.infer([ask()], RequestConfig(3, num_beams=2, n=2))[0].choices) == 2
    model.load_state_dict(reference.state_dict())
    assert_runs(reference, engine)
    trained = models.tiny(seed=2)
    engine.load_weights(trained.state_dict())
    assert_runs(trained, engine)
    assert torch.equal(model.lm_head.weight, reference.lm_head.weight)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (TransformersEngine, "attn_impl", "flash_attn"),
        (TransformersEngine, "device_map", {"model": 0, "lm_head": 1}),
        (TransformersEngine, "adapters", ["a", "b"]),
        (TransformersEngine, "model_type", "qwen2"),
        (TransformersEngine, "task_type", "embedding"),
        (TransformersEngine, "reranker_use_activation", False),
        (TransformersEngine, "revision", "v2"),
        (TransformersEngine, "template", object()),
        (TransformersEngine, "max_batchsize", 2),
        (VllmEngine, "reasoning_parser", "qwen3"),
        (VllmEngine, "num_labels", 2),
        (LmdeployEngine, "vision_batch_size", 8),
        (SglangEngine, "dp_size", 2),
        (SglangEngine, "pp_size", 2),
        (SglangEngine, "enable_dp_attention", True),
        (SglangEngine, "speculative_algorithm", "EAGLE"),
    ],
)
def test_keywords_that_we_lack_are_named(checkpoint, kind, name, value):
    with pytest.raises(UnsupportedError, match=name):
        kind(checkpoint, **{name: value})


def test_a_refused_token_is_not_printed(checkpoint):
    with pytest.raises(UnsupportedError, match="hub_token") as refused:
        LmdeployEngine(checkpoint, hub_token="hf_secret")
    assert "hf_secret" not in str(refused.value)


def test_an_option_with_two_values_is_refused(checkpoint):
    with pytest.raises(InvalidRequestError, match="max_num_seqs is given twice"):
        VllmEngine(checkpoint, max_num_seqs=2, engine_kwargs={"max_num_seqs": 4})


def test_adapter_of_a_quantised_base(engine, checkpoint, reference, tmp_path):
    tuned = save_adapter(folder := str(tmp_path), checkpoint, **QLORA)
    qlora = TransformersEngine(checkpoint, adapters=[folder], **ON_CPU)
    assert_runs(quantised(checkpoint, folder), qlora)
    with pytest.raises(UnsupportedError, match="load_weights"):
        qlora.load_weights(reference.state_dict())
    assert_runs(tuned, TransformersEngine(checkpoint, adapters=[folder], load_args=False, **ON_CPU))
    for refused in (
        lambda: engine.infer([ask()], adapter_request=AdapterRequest("qlora", folder)),
        lambda: TransformersEngine(reference, adapters=[folder]),
        lambda: VllmEngine(checkpoint, adapters=[folder]),
    ):
        with pytest.raises(UnsupportedError, match=r"quantises the base model.*load_args=False"):
            refused()


def test_vouching_for_the_plugins(checkpoint, tmp_path):
    tuned = save_adapter(folder := str(tmp_path), checkpoint, external_plugins=["gone.py"])
    with pytest.raises(UnsupportedError, match="ignore_plugins=True"):
        TransformersEngine(checkpoint, adapters=[folder], **ON_CPU)
    engine = TransformersEngine(checkpoint, adapters=[folder], ignore_plugins=True, **ON_CPU)
    assert_runs(tuned, engine, adapter_request=AdapterRequest("again", folder))
