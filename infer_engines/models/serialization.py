"""All that an engine needs to know of a model that runs in another process, which is everything but its weights."""

import base64
import json
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import transformers

from infer_engines.errors import EngineError
from infer_engines.models import loading
from infer_engines.models.info import describe
from infer_engines.models.processors import load_processor
from infer_engines.models.spec import ModelInfo, ModelRequest
from infer_engines.weights.modules import main_dtype
from infer_engines.weights.transfer.serialization import dtype_name, dtype_named


@dataclass(frozen=True)
class ModelDescription:
    name: str
    files: dict[str, str]  # as `saved_files` gives them
    dtype: str
    generation_config: dict[str, Any]
    max_model_len: int
    why_no_vision: str | None


def describe_model(info: ModelInfo, skeleton: Any, name: str) -> ModelDescription:
    return ModelDescription(
        name=name,
        files=saved_files(skeleton.config, info.vision and info.vision.processor, info.tokenizer),
        dtype=dtype_name(main_dtype(skeleton)),
        generation_config=json.loads(info.generation_config.to_json_string(use_diff=True)),
        max_model_len=info.max_model_len,
        why_no_vision=None if info.vision else info.why_no_vision,
    )


def model_from(model: ModelDescription, request: ModelRequest, folder: str) -> tuple[ModelInfo, Any]:
    """The model's facts and its skeleton. A tokenizer may go on reading its files in `folder`."""
    write_files(model.files, Path(folder))
    with loading.reading_model(model.name):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=request.trust_remote_code)
        tokenizer = loading.load_tokenizer(request, [folder])
        processor = None if model.why_no_vision else load_processor(request, [folder], config)
        skeleton = loading.empty_model(config, dtype_named(model.dtype), request.trust_remote_code)
    skeleton.generation_config = transformers.GenerationConfig()
    vars(skeleton.generation_config).update(model.generation_config)  # as they are, with no check or warning
    info = describe(model.name, skeleton, tokenizer, None, processor)
    why_no_vision = model.why_no_vision or info.why_no_vision
    return replace(info, max_model_len=model.max_model_len, why_no_vision=why_no_vision), skeleton


def saved_files(*parts: Any) -> dict[str, str]:
    """What `save_pretrained` writes for each that is not None."""
    with tempfile.TemporaryDirectory(prefix="swiftlite-") as folder:
        for part in parts:
            if part is not None:
                part.save_pretrained(folder)
        files = filter(Path.is_file, Path(folder).rglob("*"))
        return {file.relative_to(folder).as_posix(): base64.b64encode(file.read_bytes()).decode() for file in files}


def write_files(files: Mapping[str, str], folder: Path) -> None:
    for name, text in files.items():
        if not (file := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise EngineError(f"the server's file {name!r} would lie outside the model's folder")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(base64.b64decode(text))
