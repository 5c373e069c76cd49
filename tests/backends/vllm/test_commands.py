"""`swift eval` with adapters, which on vLLM need options that the user has not given."""

import json
import subprocess
from pathlib import Path

from tests.backends.vllm.target import OPTIONS
from tests.cli.checks import assert_written_by
from tests.support import models
from tests.support.files import SUMS, write
from tests.support.programs import SWIFT


def test_two_checkpoints_on_one_engine(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lora, later = models.with_lora(models.tiny(), r=24), models.tiny(seed=1)
    lora.peft_config["default"].base_model_name_or_path = checkpoint
    lora.save_pretrained("lora")
    names = ["lora", models.save(later, Path("later"))]
    job = ["--val_dataset", write("a.jsonl", SUMS), "--max_new_tokens", "3", "--logprobs", "--metric", "acc", "--json"]
    backend = ["--infer_backend", "vllm", "--vllm_max_model_len", "256", "--vllm_engine_kwargs", json.dumps(OPTIONS)]
    command = [SWIFT, "eval", "--model", *names, *job, *backend, "--torch_dtype", "float32", "--result_path", "1", "2"]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert "Reloaded the weights from later" in finished.stderr
    assert list(json.loads(finished.stdout)) == names  # vLLM's own lines are not among them
    assert_written_by(lora, "1")
    assert_written_by(later, "2")
