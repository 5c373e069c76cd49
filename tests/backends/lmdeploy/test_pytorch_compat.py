"""ms-swift's `LmdeployEngine`, on LMDeploy's PyTorch engine. cpu_engine.py says what is faked."""

import contextlib

import pytest
import torch

from swiftlite import InvalidRequestError
from swiftlite.compat import LmdeployEngine, patch_lmdeploy
from tests.compat.checks import ask, assert_all_calls_agree, assert_runs
from tests.support import models


def test_calls_and_weights(pytorch_options, checkpoint, reference):
    patch_lmdeploy(load_weights=True)
    engine_kwargs = pytorch_options | {"max_batch_size": 4}
    engine = LmdeployEngine(checkpoint, torch_dtype=torch.float32, tp=1, session_len=128, engine_kwargs=engine_kwargs)
    with contextlib.closing(engine.engine):
        assert_runs(reference, engine, temperature=0.7)
        assert_all_calls_agree(engine)
        trained = models.tiny(seed=1)
        engine.load_weights(trained.state_dict())
        assert_runs(trained, engine, temperature=0.7)
        with pytest.raises(InvalidRequestError, match="is 128"):
            engine.infer([ask("a " * 200)])
