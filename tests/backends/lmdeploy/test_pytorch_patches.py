"""The patches to the PyTorch engine, on the real engine with no swiftlite engine above it.

Faked: the device and the attention kernel (cpu_engine.py).
"""

import asyncio
import contextlib

import numpy as np
import pytest
import torch

from infer_engines.backends.lmdeploy.thread import EventThread
from infer_engines.devices import resolve_device
from infer_engines.patching import patches
from tests.support import models, oracle

PROMPT = models.random_ids(50)


@pytest.fixture(autouse=True)
def unpatched(pytorch_options):
    patches.revert("lmdeploy")


@contextlib.contextmanager
def plain_engine(checkpoint):
    """Yields the engine, and a function that gives the gap between its next logprobs and a model's."""
    from lmdeploy.messages import GenerationConfig, PytorchEngineConfig
    from lmdeploy.pytorch.engine import Engine

    async def answer():
        config = GenerationConfig(max_new_tokens=3, top_k=1, logprobs=1, random_seed=0)
        instance, ids, logprobs = engine.create_instance(), [], []
        async for output in instance.async_stream_infer(1, PROMPT, gen_config=config):
            ids += output.token_ids
            logprobs += output.logprobs or []
        await instance.async_end(1)
        await asyncio.sleep(0.1)  # for the step that it runs ahead
        return ids, [row[token_id] for token_id, row in zip(ids, logprobs, strict=True)]

    def gap_to(model):
        ids, logprobs = thread.call(answer)
        return np.abs(oracle.logprobs(model, PROMPT, ids).numpy() - logprobs).max()

    config = PytorchEngineConfig(
        dtype="float32", block_size=16, max_prefill_token_num=256, logprobs_mode="raw_logprobs"
    )
    with contextlib.closing(EventThread(resolve_device("cpu"))) as thread:
        engine = thread.call(lambda: Engine(checkpoint, config))
        yield engine, gap_to
        thread.call(engine.close)


def update(tensors, finished=True):
    from lmdeploy.serve.openai.protocol import UpdateParamsRequest

    return UpdateParamsRequest(serialized_named_tensors=tensors, finished=finished)


def test_single_device_executor_reloads_only_with_the_patch(checkpoint, reference):
    with plain_engine(checkpoint) as (engine, gap_to):
        assert type(engine.executor).__name__ == "UniExecutor"
        with pytest.raises(NotImplementedError):
            engine.update_params(update(reference.state_dict()))

        with patches.applied("lmdeploy-single-device-reload"):
            for trained in (models.tiny(seed=1), models.tiny(seed=2)):
                assert gap_to(trained) > 100 * oracle.TOLERANCE
                first, *others = trained.state_dict().items()
                engine.update_params(update(dict(others), finished=False))
                engine.update_params(update(dict([first])))
                assert gap_to(trained) < oracle.TOLERANCE

        with pytest.raises(NotImplementedError):
            engine.update_params(update(reference.state_dict()))


@pytest.mark.parametrize("is_patched", [False, True])
def test_numpys_global_generator_is_left_alone_only_with_the_patch(checkpoint, reference, is_patched):
    with patches.applied(*["lmdeploy-own-generator"] * is_patched), plain_engine(checkpoint) as (_, gap_to):
        _, keys, position, *_ = np.random.get_state()
        assert gap_to(reference) < oracle.TOLERANCE
        _, keys_after, position_after, *_ = np.random.get_state()
    assert ((keys.tolist(), position) == (keys_after.tolist(), position_after)) == is_patched


@pytest.mark.parametrize("is_patched", [False, True])
def test_qwen2_vl_has_its_own_activation_only_with_the_patch(is_patched):
    from lmdeploy.pytorch.models import qwen2_vl
    from transformers.models.qwen2_vl.configuration_qwen2_vl import Qwen2VLVisionConfig

    with patches.applied(*["lmdeploy-vision-activation"] * is_patched):
        mlp = qwen2_vl.VisionMlp(Qwen2VLVisionConfig(embed_dim=8), torch.float32, "cpu")
    x = torch.linspace(-3, 3, 13)
    assert torch.allclose(mlp.act(x), x * torch.sigmoid(1.702 * x)) == is_patched


@pytest.mark.parametrize("is_patched", [False, True])
def test_torchs_global_generator_is_left_alone_only_with_the_patch(is_patched):
    from lmdeploy.pytorch.strategies.base.model_inputs import make_dummy_inputs

    before = torch.get_rng_state()
    with patches.applied(*["lmdeploy-own-generator"] * is_patched):
        make_dummy_inputs(2, 4, False, device="cpu", vocab_size=100)
    assert torch.equal(torch.get_rng_state(), before) == is_patched
