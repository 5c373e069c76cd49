"""The released commands and flags, as `--help` lists them, and the stored result file."""

import hashlib
import re
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest

from tests.release.signatures import assert_has

MODEL = """model adapters merge_lora torch_dtype device_map max_model_len trust_remote_code use_hf load_args
    infer_backend max_batch_size replicas ray_options"""
PROMPT = "system template template_backend use_chat_template enable_thinking response_prefix agent_template"
SAMPLING = "max_new_tokens temperature top_k top_p min_p repetition_penalty stop_words"
JOB = """num_beams logprobs top_logprobs n seed val_dataset split columns val_dataset_sample data_seed load_data_args
    result_path metric"""
FLAGS = {
    "infer": f"{MODEL} {PROMPT} {SAMPLING} {JOB} stream write_batch_size",
    "eval": f"{MODEL} {PROMPT} {SAMPLING} {JOB} eval_limit eval_output_dir json eval_dataset include_path num_fewshot",
    "deploy": f"""{MODEL} {PROMPT} {SAMPLING} host port served_model_name api_key admin_key max_requests
        max_body_bytes shutdown_timeout allowed_media_domains allowed_local_media_path""",
    "app": f"""{MODEL} {PROMPT} {SAMPLING} num_beams seed server_name server_port base_url api_key studio_title lang
        is_multimodal stream share""",
    "doctor": "help",
}
FORMAT_1 = {
    "arguments.yaml": "ee6bef429a5c1587546b63075b0825337688862011870454c620a775f0fe0f92",
    "data.csv": "0082dd3fee67e0d4c6a01e770adc0db122192a4f5d87e3a705fd269a25636f06",
    "model/config.json": "ca3d163bab055381827226140568f3bef7eaac187cebd76878e0b63e9e442356",
    "out.jsonl": "7e56ebf971653badff4164a3e30adbcf11d9bdd6f0f0533c6869b2ef71496e37",
}


@pytest.mark.parametrize("program", ["swiftlite", "swift"])
@pytest.mark.parametrize("command", FLAGS)
def test_flags(program, command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [program, command, "--help"])
    with pytest.raises(SystemExit) as exited:
        entry_points(group="console_scripts")[program].load()()
    assert exited.value.code == 0
    # Only where a flag is listed, and not where another's description mentions it.
    listed = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    assert_has(set(re.findall(r"--(\w+)", " ".join(listed))), FLAGS[command])


@pytest.mark.parametrize("name", FORMAT_1)
def test_the_stored_job_of_format_1_is_unchanged(name):
    stored = Path(__file__).parents[1] / "cli/stored/format_1" / name
    assert hashlib.sha256(stored.read_bytes()).hexdigest() == FORMAT_1[name]
