"""Spellings, files of arguments, mistakes, and the commands that go to ms-swift."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import swiftlite
from swiftlite.cli.infer import InferFlags
from swiftlite.cli.parsing import parse
from tests.support.files import write
from tests.support.programs import SWIFT


def flags_of(*arguments):
    return parse(InferFlags, "infer", arguments)


def test_spellings():
    flags = flags_of(
        "--max-new-tokens=5", "--stop_words", "a", "b c", "--stream", "--logprobs", "False", "--top_k", "-1"
    )
    assert flags == InferFlags(max_new_tokens=5, stop_words=("a", "b c"), stream=True, top_k=-1)


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ("--infer_backend pt --max_batch_size 4", {"backend": "native", "max_num_seqs": 4}),
        (
            "--infer_backend transformers --max_batch_size -1 --torch_dtype float16",
            {"backend": "native", "dtype": "float16"},
        ),
        (
            "--infer_backend vllm --vllm_max_model_len 99 --vllm-enforce-eager True "
            '--vllm_engine_kwargs {"swap_space":1}',
            {"backend": "vllm", "max_model_len": 99, "enforce_eager": True, "swap_space": 1},
        ),
        (
            "--infer_backend lmdeploy --lmdeploy_session_len 99 --lmdeploy_engine pytorch --lmdeploy_devices [1]",
            {"backend": "lmdeploy", "max_model_len": 99, "engine": "pytorch", "devices": [1]},
        ),
        (
            "--infer_backend sglang --sglang_context_length 99 --sglang_tp_size 2 --sglang_disable_cuda_graph true",
            {"backend": "sglang", "max_model_len": 99, "tp_size": 2, "disable_cuda_graph": True},
        ),
    ],
)
def test_engine_options(line, options):
    assert flags_of(*line.split()).engine_options() == {"device": "auto", "trust_remote_code": False} | options


YAML = """
model: m
max-new-tokens: 5
stream: true
system: no
top_p: null
stop_words: [007, '---']
val_dataset: a.jsonl
columns: {title: query}
native_pack_weights: false
ENV: {SWIFTLITE_TEST: 1}
"""
AS_JSON = {
    **{"model": "m", "max-new-tokens": 5, "stream": True, "system": "no", "top_p": None, "stop_words": ["007", "---"]},
    **{"val_dataset": ["a.jsonl"], "columns": {"title": "query"}, "native_pack_weights": False},
    "ENV": {"SWIFTLITE_TEST": 1},
}


@pytest.mark.parametrize(("name", "content"), [("a.yaml", YAML), ("a.json", json.dumps(AS_JSON, indent="\t"))])
def test_file_of_arguments_and_flags_that_win(tmp_path, monkeypatch, name, content):
    monkeypatch.setattr(os, "environ", {})
    flags = flags_of(write(tmp_path / name, content.encode("utf-16")), "--val_dataset", "b.jsonl")
    assert flags == InferFlags(
        model=("m",),
        max_new_tokens=5,
        stream=True,
        system="no",
        stop_words=("007", "---"),
        val_dataset=("b.jsonl",),
        columns={"title": "query"},
        backend_options={"native_pack_weights": False},
    )
    assert os.environ == {"SWIFTLITE_TEST": "1"}


@pytest.mark.parametrize(
    ("flags", "changes", "cause"),
    [
        ("--temprature 1", {}, "no flag --temprature: did you mean 'temperature'"),
        ("--structured_outputs_regex a", {}, "no flag --structured_outputs_regex"),
        ("--dataset a.jsonl", {}, "use --val_dataset"),
        ("--temperature nan", {}, "temperature must be"),
        ("--max_new_tokens 0", {}, "max_new_tokens must be"),
        ("--n two", {}, "--n: invalid int"),
        ("--stream maybe", {}, "true or false"),
        ("--seed 1 2", {}, "'2' belongs to no flag"),
        ("--columns title", {}, "JSON object"),
        ("--infer_backend vlm", {}, "did you mean 'vllm'"),
        ("--vllm_max_model_len 9", {}, "not for the native backend"),
        ("--max_model_len 8 --native_max_model_len 9", {}, "two lengths"),
        ("--native_max_model_len [1]", {}, "--max_model_len must be"),
        ("--max_batch_size 8 --native_max_num_seqs 9", {}, "max_num_seqs two values"),
        ("--torch_dtype float32 --native_dtype float16", {}, "dtype two values"),
        ("--merge_lora true", {}, "needs a LoRA checkpoint"),
        ("--max_pixels 100", {}, "this model takes none"),
        ("--agent_template hermes --template_backend jinja", {}, "--agent_template has no effect"),
        ("--enable_thinking true --use_chat_template false", {}, "--enable_thinking has no effect"),
        ("--native_tokenizer x", {}, "tokenizer is not an option"),
        ("", {"model": "~no_such_user/x"}, "no model folder"),
        ("", {"dataset": "~no_such_user/x.jsonl"}, "no dataset file"),
        ("--torch_dtype int4", {}, "--torch_dtype must be"),
        ("--template mine", {}, "cannot be reproduced"),
        ("--system absent.txt", {}, "no file absent.txt"),
        ("--metric rogue", {}, "did you mean 'rouge'"),
        ("--val_dataset_sample 0", {}, "--val_dataset_sample must be"),
        ("--data_seed 1", {}, "needs --val_dataset_sample"),
        ("--split test", {}, "a single file"),
        ("--load_data_args true", {}, "--val_dataset names other data"),
        ("--load_data_args true --load_args false", {"dataset": None}, "does not go with --load_args false"),
        ("--allowed_media_domains images.example", {}, "are for a hub dataset"),
        ("--n 2 --temperature 0 --metric acc", {}, "greedy samples are all equal"),
        ("--ignore_plugins true --load_args false", {}, "none is read"),
        ("--adapters a b", {}, "swift eval compares several"),
        ("--prompt_template {qestion}", {}, "names qestion"),
        ("--prompt_template {question}", {"dataset": None}, "--prompt_template needs a dataset"),
        ("", {"model": None}, "name a model"),
        ("", {"model": "./absent"}, "no model folder"),
        ("", {"model": "."}, "has no config.json"),
        ("", {"dataset": "absent.jsonl"}, "no dataset file"),
        ("", {"path": "sums.jsonl"}, "not a result file of swiftlite"),
        ("", {"path": "."}, "not a plain file"),
        ("", {"path": "sums.jsonl/out.jsonl"}, "cannot be written"),
        ("", {"dataset": None}, "stdin has no prompt"),
        ("--n 2", {"dataset": None}, "--n needs a dataset"),
        ("--metric acc", {"dataset": None}, "--metric needs a dataset"),
        ("--load_data_args true", {"dataset": None}, "needs ms-swift's args.json"),
    ],
)
def test_mistake_is_one_line_before_the_model_loads(infer, loads, flags, changes, cause):
    outcome = infer(*flags.split(), **changes)
    assert cause in outcome.status
    assert ("\n" in outcome.status, outcome.err, loads, Path("out.jsonl").exists()) == (False, "", [], False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("a: [", "not YAML"),
        ("- a", "names of flags"),
        ("ENV: {A=B: 1}", "ENV must be"),
        ("attn_impl: sdpa", "no flag --attn_impl"),
    ],
)
def test_bad_file_of_arguments(swift, content, cause):
    assert cause in swift("infer", write("a.yml", content)).status


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"model": ', "a.json is not JSON"),
        (b"[]", "a.json must hold a JSON object"),
        ('{"system": "café"}'.encode("latin-1"), "cannot read a.json: it is not UTF-8"),
        ('{"model": "m"}'.encode("utf-16")[:-1], "a.json is not valid UTF-16: truncated data"),
        (b"{}".ljust(16 * 2**20 + 1), "cannot read a.json: it is over the limit of 16,777,216"),
    ],
    ids=["cut", "list", "latin-1", "cut utf-16", "large"],
)
def test_bad_json_file_of_arguments(swift, content, cause):
    assert cause in swift("infer", write("a.json", content)).status


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_file_of_arguments_in_each_unicode_encoding(tmp_path, encoding):
    assert flags_of(write(tmp_path / "a.json", '{\r\n"system": "café"}'.encode(encoding))).system == "café"


def test_command_that_nobody_has(swift):
    assert "did you mean 'infer'" in swift("infre").status
    assert "install ms-swift" in swift("sft").status


@pytest.mark.parametrize("name", ["swiftlite", "swift"])
def test_both_programs_are_installed(name):
    finished = subprocess.run([SWIFT.with_name(name), "infer", "--help"], capture_output=True, text=True)
    assert "--val_dataset" in finished.stdout
    assert finished.stdout.startswith(f"usage: {name} infer ")


@pytest.mark.parametrize(
    ("arguments", "status", "start"),
    [
        ([], 0, "usage: python -m swiftlite COMMAND"),
        (["infer", "--help"], 0, "usage: python -m swiftlite infer "),
        (["infre"], 1, "error: there is no command 'infre'"),
    ],
)
def test_package_runs_as_the_program(arguments, status, start):
    finished = subprocess.run([sys.executable, "-m", "swiftlite", *arguments], capture_output=True, text=True)
    assert finished.returncode == status
    assert (finished.stdout or finished.stderr).startswith(start)


def test_version_is_the_installed_one(swift):
    installed = importlib.metadata.version("swiftlite")
    assert swiftlite.__version__ == installed
    assert swift("--version").out == f"swiftlite {installed}\n"
