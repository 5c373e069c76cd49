"""One release's real Python over the fake native module, on a faked machine with four GPUs."""

import asyncio
import contextlib
import functools
import shutil
import sys
import types

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.backends.lmdeploy import fake_turbomind, no_gpu, releases
from tests.support import models, oracle

VOCABULARY = 1024
SHAPE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.06}  # TurboMind takes no smaller heads


@contextlib.contextmanager
def turbomind(version):
    import torch._dynamo  # It lists torch's functions as it is imported, and must see the real ones.

    with releases.installed(version), pytest.MonkeyPatch.context() as monkeypatch:
        native = fake_turbomind.module(version)
        for name in ("_turbomind", "_xgrammar", "lmdeploy.turbomind._turbomind"):
            monkeypatch.setitem(sys.modules, name, native)
        import lmdeploy.turbomind  # noqa: F401

        no_gpu.install(monkeypatch.setattr)
        no_gpu.show_devices(4, monkeypatch.setattr)
        monkeypatch.setattr(torch.version, "cuda", "12.8")
        yield types.SimpleNamespace(version=version, native=native)


@functools.cache
def policy(seed, dtype=torch.float16, **overrides):
    """A float32 model whose weights are exact in `dtype`. The fake computes in float32, so the tolerance holds."""
    model = models.tiny(seed=seed, **SHAPE | {"vocab_size": VOCABULARY} | overrides)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_((parameter + 0.1 * (parameter.ndim == 1) * seed).to(dtype))  # the norms differ too
    return model


def copy_without(checkpoint, name, folder):
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    tensors = load_file(f"{checkpoint}/model.safetensors")
    del tensors[name]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return str(folder)


def gap_to(module, instance):
    """Between the oracle's logits and those of a request to LMDeploy itself, with no swiftlite engine."""
    from lmdeploy.messages import GenerationConfig

    token_ids = models.random_ids(70)

    async def ask():
        config = GenerationConfig(max_new_tokens=1, top_k=1, output_logits="generation", random_seed=0)
        return [output async for output in instance.async_stream_infer(1, token_ids, gen_config=config)]

    [output] = asyncio.run(ask())
    return (output.logits - oracle.logits(module, token_ids, [0])).abs().max().item()
