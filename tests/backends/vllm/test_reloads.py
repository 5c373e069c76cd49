"""The ways in which vLLM's releases reload weights, each through its own code."""

import copy
import importlib.util
import os
import sys
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from vllm import envs
from vllm.model_executor import model_loader
from vllm.model_executor.model_loader.weight_utils import default_weight_loader

from infer_engines.backends.vllm import worker
from tests.backends.environments import wheel_source
from tests.support import models, oracle
from tests.support.engines import probe

KEYS = "model.layers.0.self_attn.k_proj.weight"


@pytest.mark.parametrize("mode", [None, "direct"])
def test_partial_update_keeps_the_other_tensors(start, checkpoint, reference, monkeypatch, mode):
    if mode:
        monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    envs.disable_envs_cache()
    envs.enable_envs_cache()  # as an engine of the caller's own leaves it
    engine, expected = start(checkpoint), copy.deepcopy(reference)
    assert os.environ.get("VLLM_RELOAD_MODE") == mode

    update = {KEYS: models.tiny(seed=1).state_dict()[KEYS]}
    expected.load_state_dict(update, strict=False)
    engine.update_weights(update, partial=True)
    oracle.assert_matches(expected, probe(engine))


@pytest.fixture
def oldest_reload(monkeypatch):
    """The package of vLLM 0.18, in place of this release's."""
    file = wheel_source("vllm", "0.18.0") / "vllm/model_executor/model_loader/reload/__init__.py"
    spec = importlib.util.spec_from_file_location("oldest_reload", file)
    reload = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(reload)
    monkeypatch.setattr(model_loader, "reload", reload)
    return reload


class Linear(nn.Linear):
    def load_weights(self, weights):
        for name, tensor in weights:
            parameter = getattr(self, name)
            getattr(parameter, "weight_loader", default_weight_loader)(parameter, tensor)


@pytest.mark.parametrize("sent", [("weight", "bias"), ("weight",)], ids=["as it is loaded", "at the end"])
def test_layer_is_built_on_the_workers_device(oldest_reload, sent):
    """The CPU stands for the GPU, and the meta device for the host."""
    model, trained = Linear(4, 4), Linear(4, 4).state_dict()
    oldest_reload.record_metadata_for_reloading(model)
    gpu_worker = Mock(device=torch.device("cpu"), get_model=lambda: model)
    with torch.device("meta"), torch.no_grad():
        worker.begin_update(gpu_worker)
        worker.start_reload(gpu_worker)
        worker.load_bucket(gpu_worker, {name: trained[name] for name in sent})
        worker.finish_reload(gpu_worker)
        worker.end_update(gpu_worker)
    assert model.weight.equal(trained["weight"])
