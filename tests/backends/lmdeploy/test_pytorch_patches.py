"""The patches to the PyTorch engine, on the real engine with no swiftlite engine above it.

Faked: the device and the attention kernel (cpu_engine.py).
"""

import asyncio
import contextlib
import importlib
import itertools

import numpy as np
import pytest
import torch

from infer_engines.backends.lmdeploy.thread import EventThread
from infer_engines.devices import resolve_device
from infer_engines.patching import patches
from tests.support import models, oracle

PROMPT = models.random_ids(50)
LOGITS = {"max_new_tokens": 0, "output_logits": "all"}


@pytest.fixture(autouse=True)
def unpatched(pytorch_options):
    patches.revert("lmdeploy")


class PlainEngine:
    def __init__(self, checkpoint, **options):
        from lmdeploy.messages import PytorchEngineConfig
        from lmdeploy.pytorch.engine import Engine

        config = PytorchEngineConfig(
            dtype="float32", block_size=16, max_prefill_token_num=256, logprobs_mode="raw_logprobs", **options
        )
        self.thread, self.session_ids = EventThread(resolve_device("cpu")), itertools.count(1)
        self.engine = self.thread.call(lambda: Engine(checkpoint, config))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.closing(self.thread):
            self.thread.call(self.engine.close)

    def run(self, *requests):
        """The outputs of each of these prompts and settings, which are sent together."""

        async def together():
            outputs = await asyncio.gather(*itertools.starmap(self._outputs, requests))
            await asyncio.sleep(0.1)  # for the step that it runs ahead
            return outputs

        return self.thread.call(together)

    def gap_to(self, model, *before):
        """Between its next logprobs and a model's, for a request that is batched after these others."""
        *_, outputs = self.run(*before, (PROMPT, {"max_new_tokens": 3, "logprobs": 1}))
        ids = [token_id for output in outputs for token_id in output.token_ids]
        rows = [row for output in outputs for row in output.logprobs or []]
        logprobs = [row[token_id] for token_id, row in zip(ids, rows, strict=True)]
        return np.abs(oracle.logprobs(model, PROMPT, ids).numpy() - logprobs).max()

    async def _outputs(self, prompt, settings):
        from lmdeploy.messages import GenerationConfig

        instance, session_id = self.engine.create_instance(), next(self.session_ids)
        config = GenerationConfig(top_k=1, random_seed=0, **settings)
        outputs = [output async for output in instance.async_stream_infer(session_id, prompt, gen_config=config)]
        await instance.async_end(session_id)
        return outputs


def update(tensors, finished=True):
    from lmdeploy.serve.openai.protocol import UpdateParamsRequest

    return UpdateParamsRequest(serialized_named_tensors=tensors, finished=finished)


def test_single_device_executor_reloads_only_with_the_patch(checkpoint, reference):
    with PlainEngine(checkpoint) as plain:
        engine, gap_to = plain.engine, plain.gap_to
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
    with patches.applied(*["lmdeploy-own-generator"] * is_patched), PlainEngine(checkpoint) as plain:
        _, keys, position, *_ = np.random.get_state()
        assert plain.gap_to(reference) < oracle.TOLERANCE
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


@pytest.mark.parametrize("is_patched", [False, True])
def test_cached_prompt_has_all_its_logits_only_with_the_patch(checkpoint, is_patched):
    with (
        patches.applied(*["lmdeploy-scoring"] * is_patched),
        PlainEngine(checkpoint, enable_prefix_caching=True) as plain,
    ):
        plain.run((PROMPT, {"max_new_tokens": 3}))
        [outputs] = plain.run((PROMPT, LOGITS))
    assert (len(outputs[-1].logits) == len(PROMPT)) == is_patched


@pytest.mark.parametrize("is_patched", [False, True])
def test_request_batched_after_one_for_logits_is_right_only_with_the_patch(checkpoint, reference, is_patched):
    with patches.applied(*["lmdeploy-scoring"] * is_patched), PlainEngine(checkpoint) as plain:
        gap = plain.gap_to(reference, (models.random_ids(60, seed=1), LOGITS))
    # 0.14 does not yet treat max_new_tokens=0 apart, so it is right either way.
    assert (gap < oracle.TOLERANCE) == (is_patched or importlib.import_module("lmdeploy").__version__ == "0.14.0")
