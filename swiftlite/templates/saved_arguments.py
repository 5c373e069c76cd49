"""The `args.json` that ms-swift saves with a checkpoint. It is only read: nothing that it names is run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from infer_engines.errors import InvalidRequestError, UnsupportedError
from infer_engines.logs import logger

_MAX_JSON_BYTES = 16 * 2**20
_PROMPT_KINDS = {
    "template": str,
    "system": str,
    "use_chat_template": bool,
    "response_prefix": str,
    "agent_template": str,
}
_CHANGE_THE_BASE = ("new_special_tokens", "rope_scaling")  # a full checkpoint has them in its own files


def read_object(path: Path) -> dict[str, Any]:
    """A small JSON file, in UTF-8, UTF-16 or UTF-32."""
    if path.stat().st_size > _MAX_JSON_BYTES:
        raise InvalidRequestError(f"cannot read {path}: it is over the limit of {_MAX_JSON_BYTES:,} bytes")
    try:
        content = json.loads(raw := path.read_bytes())
    except UnicodeDecodeError as error:
        if error.encoding == "utf-8":
            raise InvalidRequestError(f"cannot read {path}: it is not UTF-8: save the file in that encoding") from None
        raise InvalidRequestError(f"{path} is not valid {json.detect_encoding(raw).upper()}: {error.reason}") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidRequestError(f"{path} must hold a JSON object")
    return content


@dataclass(frozen=True)
class SavedArguments:
    path: Path
    values: dict[str, Any]

    @classmethod
    def find(cls, *folders: Path) -> Self | None:
        for path in (folder / "args.json" for folder in folders):
            # Other trainers use the name too.
            if path.is_file() and {"swift_version", "template"} & (values := read_object(path)).keys():
                return cls(path, values)
        return None

    def check(self, *, is_adapter: bool) -> None:
        if (task := self._get("task_type", str)) not in (None, "causal_lm"):
            raise UnsupportedError(f"{self.path} is of a {task} model, which generates no text")
        if plugins := self.values.get("external_plugins") or self.values.get("custom_register_path"):
            logger.warning(f"{self.path} names the plugins {plugins}, which are not run.")
        if not is_adapter:
            return
        for name in _CHANGE_THE_BASE:
            if self.values.get(name):
                raise UnsupportedError(
                    f"{self.path} sets {name}, which changes the base model: merge the adapter with ms-swift first"
                )
        if method := self.values.get("quant_method"):
            logger.warning(f"{self.path} has quant_method {method}. The base model runs as it is stored.")

    def base_model(self) -> str | None:
        """The very folder that it was trained from, if that is still here."""
        if (folder := self._get("model_dir", str)) and Path(folder).is_dir():
            return str(folder)
        if (revision := self._get("model_revision", str)) not in (None, "master", "main"):
            raise UnsupportedError(f"{self.path} names the revision {revision}: download it, and pass it as --model")
        return self._get("model", str) or None

    def prompting(self) -> dict[str, Any]:
        found = {name: self._get(name, kind) for name, kind in _PROMPT_KINDS.items()}
        return {name: value for name, value in found.items() if value is not None}

    def validation_data(self) -> tuple[list[str], dict[str, str] | None]:
        """The datasets, and their renamed columns."""
        if datasets := self._get("val_dataset", list):
            return list(map(str, datasets)), self._get("columns", dict) or None
        if not self.values.get("split_dataset_ratio"):
            return [], None
        # Splitting again would depend on ms-swift's release, and could put training rows among these.
        checkpoint = self.path.parent
        for folder in (checkpoint, checkpoint.resolve().parent, Path(self._get("output_dir", str) or checkpoint)):
            if (held_out := folder / "val_dataset.jsonl").is_file():
                return [str(held_out)], None
        raise InvalidRequestError(
            f"{self.path} held rows out of its training data, and the val_dataset.jsonl in which ms-swift saved them "
            "is not beside the checkpoint: pass it as --val_dataset"
        )

    def _get(self, name: str, kind: type) -> Any:
        if (value := self.values.get(name)) is not None and not isinstance(value, kind):
            raise InvalidRequestError(f"in {self.path}, {name} must be a {kind.__name__}, not {value!r}")
        return value
