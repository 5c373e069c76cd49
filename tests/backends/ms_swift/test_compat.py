"""`swiftlite.compat` against ms-swift itself: one script under both imports, then the signatures and the helpers."""

import ast
import asyncio
import dataclasses
import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import swift
import torch
from swift.infer_engine import utils
from transformers import GenerationConfig

from swiftlite import compat
from swiftlite.compat import loading as compat_loading
from tests.support import models, oracle

_FROM_THE_TOP = ("AdapterRequest", "InferRequest", "InferStats", "RequestConfig", "TransformersEngine", "get_template")
_FROM_UTILS = [name for name in compat.__all__ if name.startswith(("patch_", "prepare_")) or name.endswith("Streamer")]
theirs = SimpleNamespace(
    **{name: getattr(swift, name) for name in _FROM_THE_TOP}, **{name: getattr(utils, name) for name in _FROM_UTILS}
)


def chat(*turns):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(turns)]


def script(names, checkpoint, adapter):
    found = {}
    engine = names.TransformersEngine(
        checkpoint, model_type="llama", template_type="chatml", torch_dtype=torch.float32, max_batch_size=2
    )
    requests = [names.InferRequest(chat("Name a river.")), {"messages": chat("Hi", "Hello.", "Why?")}]
    config, stats = names.RequestConfig(6, 0, logprobs=True, top_logprobs=2, return_details=True), names.InferStats()
    found["batch"] = engine.infer(requests, config, metrics=[stats])
    found["plain"] = engine.infer(requests[:1], names.RequestConfig(max_tokens=3))
    found["continued"] = engine.infer([names.InferRequest(chat("Name a river.", "The longest is "))], config)
    found["async"] = [asyncio.run(engine.infer_async(requests[0], config))]
    stop = engine.tokenizer.decode(found["batch"][0].choices[0].token_ids[2])
    found["stopped"] = engine.infer(requests[:1], dataclasses.replace(config, stop=[stop]))

    streams = engine.infer(requests, names.RequestConfig(6, 0, stream=True), [stats])
    chunks = [[chunk for chunk in stream if chunk is not None] for stream in reversed(streams)]
    # ms-swift's stream loses the spaces that its unstreamed answer starts with.
    found["streamed"] = ["".join(chunk.choices[0].delta.content for chunk in each).lstrip() for each in chunks]
    found["last chunk"] = dataclasses.asdict(chunks[0][-1])
    del found["last chunk"]["choices"][0]["delta"]["content"]  # ms-swift holds the last word back until then
    found["stats"] = {name: value if name.startswith("num_") else value > 0 for name, value in stats.compute().items()}

    engine.template = names.get_template(engine.processor, "Be brief.", template_type="qwen3")
    found["other template"] = engine.infer(requests[:1], config)
    found["adapter"] = engine.infer(requests[:1], config, adapter_request=names.AdapterRequest("sft", adapter))
    found["base again"] = engine.infer(requests[:1], config)

    template = names.get_template(engine.processor, template_type="chatml", template_backend="jinja")
    found["live"] = names.TransformersEngine(models.tiny(seed=1), template=template).infer(requests[:1], config)
    tuned = names.TransformersEngine(checkpoint, adapters=[adapter], model_type="llama", torch_dtype=torch.float32)
    found["adapters"] = tuned.infer(requests[:1], config)
    return found


def comparable(value, number):
    """Without the fields that name one response, and `images_size`, which ms-swift gives as None or []."""
    if dataclasses.is_dataclass(value):
        value = dataclasses.asdict(value)
    if isinstance(value, dict) and "bytes" in value:  # for part of a character, ms-swift gives those of U+FFFD
        value = value | {"bytes": bytes(value["bytes"]).decode(errors="replace")}
    if isinstance(value, dict):
        return {
            name: name in ("id", "created", "model", "images_size") or comparable(item, number)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [comparable(item, number) for item in value]
    return number(value) if isinstance(value, float) else value


def test_one_script_gives_the_same_under_both_imports(checkpoint, tmp_path):
    models.with_lora(models.tiny()).save_pretrained(tmp_path)
    (tmp_path / "args.json").write_text(
        json.dumps({"template": "default", "system": "Be exact.", "use_chat_template": True})
    )
    expected, found = (script(names, checkpoint, str(tmp_path)) for names in (theirs, compat))
    for step in expected:
        wanted = comparable(expected[step], lambda value: pytest.approx(value, abs=oracle.TOLERANCE))
        assert comparable(found[step], float) == wanted, step


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


@pytest.mark.parametrize("name", [*_FROM_UTILS, "InferRequest", "RequestConfig", "InferStats"])
def test_signatures_are_the_same(name):
    assert parameters(getattr(compat, name)) == parameters(getattr(theirs, name))


@pytest.mark.parametrize("method", ["infer", "infer_async"])
def test_the_engines_methods_are_the_same(method):
    assert parameters(getattr(compat.InferEngine, method)) == parameters(getattr(theirs.TransformersEngine, method))


BACKEND_OPTIONS = {
    "TransformersEngine": {"max_num_seqs"},
    "VllmEngine": {
        *("gpu_memory_utilization", "tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"),
        *("max_num_seqs", "disable_custom_all_reduce", "enforce_eager", "disable_cascade_attn", "load_format"),
        *("enable_lora", "max_loras", "max_lora_rank", "enable_sleep_mode", "logprobs_mode"),
    },
    "LmdeployEngine": {"tp", "cache_max_entry_count", "quant_policy"},
    "SglangEngine": {
        *("tp_size", "pp_size", "dp_size", "ep_size", "enable_ep_moe", "enable_dp_attention", "disable_cuda_graph"),
        *("kv_cache_dtype", "disable_custom_all_reduce", "log_level"),
    },
}


@pytest.mark.parametrize("name", BACKEND_OPTIONS)
def test_every_keyword_is_taken_at_its_default(name, monkeypatch):
    """Read from the source, since three of these modules import their library."""
    source = Path(utils.__file__).with_name(f"{name.removesuffix('Engine').lower()}_engine.py").read_text()
    [kind] = [node for node in ast.parse(source).body if getattr(node, "name", None) == name]
    [arguments] = [node.args for node in kind.body if getattr(node, "name", None) == "__init__"]
    defaults = {key.arg: value.value for key, value in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)}
    passed = {}

    def load_engine(model, backend, **options):
        passed.update(options)
        return SimpleNamespace(tokenizer=models.smol_tokenizer(), vision=None)

    monkeypatch.setattr(compat_loading, "load_engine", load_engine)
    getattr(compat, name)(**{arguments.args[1].arg: models.SMOL}, **defaults)
    assert passed.keys() == BACKEND_OPTIONS[name]


@pytest.mark.parametrize("saved", [{}, {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.9}])
@pytest.mark.parametrize("asked", [{}, {"temperature": 0}, {"temperature": 0.8, "top_k": 5, "repetition_penalty": 1.3}])
def test_prepared_configs_generate_the_same(reference, saved, asked):
    def generated(names):
        checkpoints = GenerationConfig(eos_token_id=models.EOS, **saved)
        config = names.prepare_generation_config(checkpoints, names.RequestConfig(4, **asked), models.smol_tokenizer())
        tokens, logits = names.TokensIteratorStreamer(), names.LogitsStreamer()
        torch.manual_seed(0)
        prompt = torch.tensor([models.random_ids(5)])
        reference.generate(prompt, generation_config=config, streamer=tokens, logits_processor=[logits])
        return [ids.tolist() for ids in tokens], [scores.sum().item() for scores in logits.queue.queue]

    assert generated(compat) == generated(theirs)


@pytest.mark.parametrize("template_type", ["chatml", "qwen3"])
def test_streamers_give_the_same_text(template_type):
    processor = swift.get_processor(models.SMOL, model_type="llama")
    ids = processor.encode("Two  lines:\n你好 🙂<repo_name>\n and a word<|im_end|>")

    def text(names):
        streamer = names.InferStreamer(names.get_template(processor, template_type=template_type))
        return "".join(streamer.get_printable_text(ids[:end], end == len(ids)) for end in range(len(ids) + 1))

    assert text(compat) == text(theirs)
