"""Recognises the checkpoint of a reward model, a classifier or a critic.

With tied embeddings such a checkpoint lacks no tensor of a language model, so it would load as one without its head.
"""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

import safetensors
import torch
import transformers

from infer_engines.errors import UnsupportedError
from infer_engines.weights.adapter_config import ADAPTER_CONFIG

_CLASSES = re.compile(r"Classification|QuestionAnswering|MultipleChoice|RewardModel|ValueHead")
_HEADS = {"score", "classifier", "classification_head", "qa_outputs", "v_head", "value_head", "reward_head"}
_PEFT_TASKS = ("SEQ_CLS", "TOKEN_CLS", "QUESTION_ANS")
_HEAD_FILES = ("value_head.safetensors", "value_head.bin")  # LLaMA-Factory saves it beside the language model


def check_head(name: str, base: str | None, config: Any) -> None:
    """`base` is that of a PEFT checkpoint. Other tensors that a model does not use, such as MTP layers, may stay."""
    if base and (file := _find(name, ADAPTER_CONFIG)):
        task = json.loads(file.read_bytes()).get("task_type")
        if task in _PEFT_TASKS:
            _refuse(name, f"is an adapter for the task {task}")
    for head_file in _HEAD_FILES:
        if Path(name, head_file).is_file():
            _refuse(name, f"has a value head in {head_file}")
    place = base or name
    for architecture in filter(_CLASSES.search, config.architectures or ()):
        _refuse(place, f"is a {architecture}")
    for tensor in _tensor_names(place):
        if tensor.partition(".")[0] in _HEADS:
            _refuse(place, f"has a classification or value head ({tensor})")


def _refuse(place: str, what: str) -> NoReturn:
    raise UnsupportedError(
        f"the checkpoint {place!r} {what}, and an engine runs only a language-model head. If you mean to generate "
        "without the other head, load the checkpoint with AutoModelForCausalLM and pass that module"
    )


def _tensor_names(place: str) -> list[str]:
    """No shard is fetched or opened. Weights in another format are left to the library that loads them."""
    for weights in ("model.safetensors", "pytorch_model.bin"):
        if file := _find(place, weights):
            if file.suffix == ".bin":
                return list(torch.load(file, "meta", weights_only=True))
            with safetensors.safe_open(file, "pt") as opened:
                return list(opened.keys())
        if index := _find(place, f"{weights}.index.json"):
            return list(json.loads(index.read_bytes())["weight_map"])
    return []


def _find(place: str, name: str) -> Path | None:
    if Path(place).is_dir():
        return file if (file := Path(place, name)).is_file() else None
    found = transformers.utils.cached_file(place, name, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None
