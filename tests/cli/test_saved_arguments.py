"""The model and the images that an ms-swift checkpoint gets. The suite `ms-swift` compares with ms-swift itself."""

import json
from pathlib import Path

import pytest
from PIL import Image

from swiftlite.cli.checkpoints import find_checkpoints
from swiftlite.cli.flags import ModelFlags
from tests.cli.checks import assert_written_by
from tests.support import vision
from tests.support.files import records, write
from tests.support.ms_swift import QLORA, quantised, save_adapter, save_arguments
from tests.support.oracle import TOLERANCE

PICTURE = vision.picture(0, (300, 200))
REWARD = "from swift.rewards import orms\norms['short'] = len\n"
DATASET = "from swift.dataset import DatasetMeta, register_dataset\nregister_dataset(DatasetMeta())\n"


def stamp(path="out.jsonl"):
    return records(path)[0]["swiftlite"]


@pytest.mark.parametrize("bits", [4, 8])
def test_adapter_runs_on_the_quantised_base(infer, checkpoint, bits):
    tuned = save_adapter("lora", checkpoint, **QLORA | {"quant_bits": bits})
    # In 8 bits, a token's result depends on the others in its forward pass, so only one pass can be compared.
    flags = ["--adapters", "lora", "--logprobs", "true", "--max_new_tokens", 1 if bits == 8 else 3]
    assert infer(*flags, dataset="sums.jsonl#1").status == 0
    assert_written_by(quantised(checkpoint, "lora", bits))
    with pytest.raises(AssertionError):
        assert_written_by(tuned)
    assert "quantization" in infer(*flags, "--load_args", "false", dataset="sums.jsonl#1").status
    assert infer(*flags, "--load_args", "false", dataset="sums.jsonl#1", path="plain.jsonl").status == 0
    assert_written_by(tuned, "plain.jsonl")


def test_eval_gives_each_checkpoint_its_own_base(swift, checkpoint):
    saved = {"a": QLORA, "b": QLORA, "c": {}}
    tuned = {name: save_adapter(name, checkpoint, seed, **saved[name]) for seed, name in enumerate(saved)}
    flags = ["--val_dataset", "sums.jsonl#1", "--metric", "acc", "--logprobs", "true", "--max_new_tokens", 3]
    assert swift("eval", "--adapters", *saved, *flags, "--result_path", "a.jsonl", "b.jsonl", "c.jsonl").status == 0
    for name in saved:
        assert_written_by(quantised(checkpoint, name) if saved[name] else tuned[name], f"{name}.jsonl")


def test_merged_checkpoint_is_quantised_only_where_ms_swift_does_so(tmp_path):
    write(tmp_path / "config.json", "{}")
    save_arguments(tmp_path, **QLORA)
    found = [find_checkpoints(ModelFlags(model=(str(tmp_path),), infer_backend=name)) for name in ("pt", "vllm")]
    assert [bool(checkpoint.settings.quantization) for [checkpoint] in found] == [True, False]


def test_dtype_of_training_is_the_default(infer, checkpoint, loads):
    for name in ("float32", "bfloat16"):
        save_adapter(name, checkpoint, torch_dtype=name)
        assert infer("--adapters", name, dataset="sums.jsonl#1", path=f"{name}.jsonl").status == 0
    assert infer("--adapters", "bfloat16", "--torch_dtype", "float32", dataset="sums.jsonl#1").status == 0
    assert [options.get("dtype") for options in loads] == [None, "bfloat16", "float32"]
    assert [stamp(f"{name}.jsonl").get("dtype") for name in ("float32", "bfloat16")] == [None, "bfloat16"]


@pytest.mark.parametrize(
    ("saved", "flags", "cause"),
    [
        ({"quant_method": "hqq", "quant_bits": 4}, [], "quant_method hqq"),
        (QLORA, ["--infer_backend", "vllm"], "only the native backend"),
        (QLORA, ["--replicas", 2], "without replicas"),
        (QLORA, ["--merge_lora", "true"], "drop --merge_lora"),
        ({"tuner_type": "lora_llm"}, [], "tuner_type lora_llm"),
        ({"external_plugins": ["plugin.py"]}, [], "line 1 of plugin.py has `open`"),
        ({"custom_register_path": "gone.py"}, [], "no file gone.py"),
    ],
)
def test_what_cannot_be_followed_is_refused(infer, checkpoint, loads, saved, flags, cause):
    write("plugin.py", "open('ran', 'w')")
    save_adapter("lora", checkpoint, **saved)
    status = infer("--adapters", "lora", *flags).status
    assert (cause in status, "--load_args false" in status, loads, Path("ran").exists()) == (True, True, [], False)


def test_vouching_for_the_plugins_keeps_the_other_settings(infer, checkpoint, loads):
    save_adapter("lora", checkpoint, external_plugins=["gone.py"], torch_dtype="bfloat16", max_pixels=9, **QLORA)
    status = infer("--adapters", "lora").status
    for advice in ("--ignore_plugins true", "--torch_dtype", "--max_pixels", "quant_method (no flag"):
        assert advice in status
    assert "model_kwargs" not in status
    save_adapter("plain", checkpoint, external_plugins=["gone.py"], torch_dtype="bfloat16")
    assert infer("--adapters", "plain", "--ignore_plugins", "true", dataset="sums.jsonl#1").status == 0
    assert [options["dtype"] for options in loads] == ["bfloat16"]


def test_plugins_for_training_stop_only_the_rows_that_they_may_rewrite(infer, checkpoint):
    plugins = [write("reward.py", REWARD), write("rows.py", DATASET)]
    tuned = save_adapter("lora", checkpoint, external_plugins=plugins, val_dataset=["sums.jsonl"])
    assert "['rows.py']" in infer("--adapters", "lora", "--load_data_args", "true", dataset=None).status
    assert infer("--adapters", "lora", "--logprobs", "true", dataset="sums.jsonl#1").status == 0
    assert_written_by(tuned)


@pytest.fixture
def look(infer):
    """Runs a tiny model of that kind on `PICTURE`."""

    def look(kind, *flags, path="out.jsonl", **saved):
        vision.save_vlm(kind, kind)
        if saved:
            save_arguments(kind, **saved)
        PICTURE.save("a.png")
        rows = write("a.jsonl", [{"query": "Q", "images": ["a.png"]}])
        return infer(*flags, "--logprobs", "true", model=kind, dataset=rows, path=path).status

    return look


def assert_saw(kind, image, path="out.jsonl", **options):
    model, processor = vision.tiny_vlm(kind)
    text = processor.apply_chat_template(vision.chat([image, "Q"]), add_generation_prompt=True)
    inputs = processor(text=[text], images=[[image]], return_tensors="pt", **options)
    tokens = records(path)[0]["logprobs"]["content"]
    expected = vision.logprobs(model, inputs, [token["token_id"] for token in tokens]).tolist()
    assert [token["logprob"] for token in tokens] == pytest.approx(expected, abs=TOLERANCE)


def test_max_pixels_of_the_checkpoint_or_the_flag(look, infer, monkeypatch):
    monkeypatch.setenv("MAX_PIXELS", "784")  # which ms-swift does not read for this model
    assert look("llava", max_pixels=600) == 0
    assert_saw("llava", PICTURE.resize((30, 20), Image.Resampling.BILINEAR))
    assert "resizing" in look("llava", "--max_pixels", 0)
    assert look("llava", "--max_pixels", 0, path="whole.jsonl") == 0
    assert_saw("llava", PICTURE, "whole.jsonl")
    assert infer(model="llava", dataset="sums.jsonl#1", path="text.jsonl").status == 0
    assert ["resizing" in stamp(name) for name in ("out.jsonl", "whole.jsonl", "text.jsonl")] == [True, False, False]


@pytest.mark.parametrize(
    ("variables", "saved", "size"),
    [
        ({"MAX_PIXELS": 784 * 7}, {}, (84, 56)),
        ({}, {"max_pixels": None}, (308, 196)),  # past the processor's own limit
        ({}, {"model_kwargs": {"image_max_token_num": 7}}, (84, 56)),
        ({"MAX_PIXELS": 784 * 25}, {"model_kwargs": {"image_max_token_num": 7}}, (168, 112)),
    ],
)
def test_variables_size_qwens_images(look, monkeypatch, variables, saved, size):
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert look("qwen2_vl", **saved) == 0
    assert_saw("qwen2_vl", PICTURE.resize(size), do_resize=False)


@pytest.mark.parametrize(
    ("kind", "name", "value", "cause"),
    [
        ("qwen2_vl", "MAX_PIXELS", "1e6", "a whole number"),
        ("qwen2_vl", "MAX_PIXELS", "784", "at least 4 tokens and at most 1"),
        ("internvl_chat", "MAX_NUM", "6", "MAX_NUM cannot be applied"),
    ],
)
def test_variable_that_cannot_be_applied(infer, loads, monkeypatch, kind, name, value, cause):
    Path("model").mkdir()
    write("model/config.json", json.dumps({"model_type": kind, "vision_config": {}}))
    monkeypatch.setenv(name, value)
    assert (cause in infer(model="model").status, loads) == (True, [])
