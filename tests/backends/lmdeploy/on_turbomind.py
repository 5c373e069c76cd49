"""One release's real Python over the fake native module, on a faked machine with four GPUs."""

import asyncio
import contextlib
import functools
import gc
import shutil
import sys
import types

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import load_file, save_file

from tests.backends.lmdeploy import fake_module_tree, fake_turbomind, no_gpu, releases
from tests.support import models, oracle
from tests.support.engines import request, rollout

VOCABULARY = 1024
SHAPE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.06}  # TurboMind takes no smaller heads


@contextlib.contextmanager
def turbomind(version):
    import torch._dynamo  # It lists torch's functions as it is imported, and must see the real ones.

    with releases.installed(version), pytest.MonkeyPatch.context() as monkeypatch:
        native = (fake_module_tree if Version(version) >= Version("0.14") else fake_turbomind).module(version)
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


def experts(seed):
    return policy(seed, model_type="qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)


@functools.cache
def qwen3_5(seed):
    """LMDeploy reads its experts whether they are saved apart or fused."""
    text = SHAPE | {
        "vocab_size": VOCABULARY,
        "max_position_embeddings": models.CONTEXT,
        "layer_types": ["linear_attention", "full_attention"],
        **dict.fromkeys(["num_hidden_layers", "num_key_value_heads", "num_experts_per_tok"], 2),
        **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
        **dict.fromkeys(["num_attention_heads", "num_experts"], 4),
        **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size"], 64),
    }
    vision = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 1, "out_hidden_size": 256}
    config = transformers.Qwen3_5MoeConfig(text_config=text, vision_config=vision)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float16).eval()


def without_vision(release):
    return {"disable_vision_encoder" if release.version == "0.14.0" else "language_model_only": True}


def save_fused(module, folder):
    module.save_pretrained(folder, save_original_format=False)
    models.smol_tokenizer().save_pretrained(folder)
    return str(folder)


def start_alone(path, **fields):
    """LMDeploy's own object, with no swiftlite engine."""
    from lmdeploy.messages import TurbomindEngineConfig
    from lmdeploy.turbomind import TurboMind

    gc.collect()
    config = TurbomindEngineConfig(dtype="float16", **fields)
    return TurboMind.from_pretrained(path, tokenizer=None, engine_config=config)


def probe(engine):
    """The prompt is longer than TurboMind's cache block of 64."""
    return engine.infer([request(70)], rollout(n=2, max_tokens=4))


def emptied_before(kind, method, action, monkeypatch):
    """The devices on which `action` has emptied torch's cache by its first call of this native method."""
    emptied, seen, native_method = set(), [], getattr(kind, method)
    with monkeypatch.context() as watched:
        watched.setattr(torch.cuda, "empty_cache", lambda: emptied.add(no_gpu.current_index()))
        watched.setattr(kind, method, lambda *arguments: seen.append(set(emptied)) or native_method(*arguments))
        action()
    return seen[0]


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
