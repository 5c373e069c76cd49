"""The `args.json` that ms-swift saves with a checkpoint. It is only read: nothing that it names is run."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from infer_engines import checks
from infer_engines.errors import InvalidRequestError, UnsupportedError
from swiftlite.templates.plugins import OpaquePluginError, registers_dataset

_MAX_JSON_BYTES = 16 * 2**20
_PROMPT_KINDS = {
    "template": str,
    "system": str,
    "use_chat_template": bool,
    "response_prefix": str,
    "agent_template": str,
}
_CHANGE_THE_BASE = ("new_special_tokens", "rope_scaling")  # a full checkpoint has them in its own files
# Their checkpoints are PEFT's own. `lora_llm` keeps a trained vision encoder in a file that PEFT does not read.
_PEFT_TUNERS = ("lora", "longlora", "adalora", "vera", "boft", "fourierft", "bone", "ia3")
_STORED_QUANTISED = ("awq", "gptq", "gptq_v2")  # ms-swift does not quantise with these while it loads
DTYPES = ("float32", "bfloat16", "float16")
# What restores each setting when the file is not read.
_REMEDIES = {
    **{name: f"--{name}" for name in ("template", "system", "response_prefix", "agent_template")},
    **{name: f"--{name}" for name in ("torch_dtype", "max_pixels")},
    "model_kwargs": "environment variables, such as MAX_PIXELS",
    "quant_method": "no flag restores it, so the base model runs as it is stored",
}
_UNSET: tuple[object, ...] = (None, {})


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


def take_keywords(options: dict[str, Any]) -> tuple[bool, bool]:
    """Takes a script's `load_args` and `ignore_plugins` out of its options."""
    load_args = checks.flag("load_args", options.pop("load_args", True))
    ignore_plugins = checks.flag("ignore_plugins", options.pop("ignore_plugins", False))
    if ignore_plugins and not load_args:
        raise InvalidRequestError("ignore_plugins has no effect with load_args=False: drop one of them")
    return load_args, ignore_plugins


@dataclass(frozen=True)
class SavedArguments:
    path: Path
    values: dict[str, Any]
    ignore_plugins: bool = False  # the user vouches for those whose effect is not known

    @classmethod
    def find(cls, *folders: Path, ignore_plugins: bool = False) -> Self | None:
        for path in (folder / "args.json" for folder in folders):
            # Other trainers use the name too.
            if path.is_file() and {"swift_version", "template"} & (values := read_object(path)).keys():
                return cls(path, values, ignore_plugins)
        return None

    @classmethod
    def checked(cls, *places: object, ignore_plugins: bool) -> Self | None:
        """Of the first that is a folder with such a file. An adapter's place goes before its base's."""
        folders = (Path(place) for place in places if isinstance(place, str | os.PathLike))
        if saved := cls.find(*folders, ignore_plugins=ignore_plugins):
            saved.check()
        return saved

    @property
    def is_adapter(self) -> bool:
        return self.path.with_name("adapter_config.json").is_file()

    def check(self) -> None:
        if (task := self._get("task_type", str)) not in (None, "causal_lm"):
            raise UnsupportedError(f"{self.path} is of a {task} model, which generates no text")
        self._dataset_plugins()
        if not self.is_adapter:
            return
        changes = [name for name in _CHANGE_THE_BASE if self.values.get(name)]
        if (tuner := self._get("tuner_type", str) or self._get("train_type", str)) not in (None, *_PEFT_TUNERS):
            changes.append(f"tuner_type {tuner}")
        if changes:
            raise self.refusal(
                f"sets {changes[0]}, which changes the base model: merge the adapter with ms-swift first"
            )

    def refusal(self, reason: str) -> UnsupportedError:
        losses = [f"{name} ({remedy})" for name, remedy in _REMEDIES.items() if self.values.get(name) not in _UNSET]
        if self.values.get("use_chat_template") is False:
            losses.append("use_chat_template (--use_chat_template false)")
        lost = f". That loses these, unless you restore them as shown: {', '.join(losses)}" if losses else ""
        return UnsupportedError(
            f"{self.path} {reason}. To run without this file, pass --load_args false (in a script, load_args=False)"
            + lost
        )

    def base_model(self) -> str | None:
        """The very folder that it was trained from, if that is still here."""
        if (folder := self._get("model_dir", str)) and Path(folder).is_dir():
            return str(folder)
        self.check_revision()
        return self._get("model", str) or None

    def check_revision(self) -> None:
        """For a base model that comes from the hub."""
        if (revision := self._get("model_revision", str)) not in (None, "master", "main"):
            raise self.refusal(f"names the revision {revision}: download it, and pass its folder as --model")

    def dtype(self, name: str) -> str | None:
        dtype = (self._get(name, str) or "").removeprefix("torch.")
        if dtype and dtype not in DTYPES:
            raise self.refusal(f"has {name} {dtype}, which is none of {', '.join(DTYPES)}")
        return dtype or None

    def quantization(self) -> dict[str, Any] | None:
        """The arguments of the `BitsAndBytesConfig` with which a base that is not stored quantised is loaded."""
        if (method := self._get("quant_method", str)) in (None, *_STORED_QUANTISED):
            return None
        if method != "bnb" or (bits := self.values.get("quant_bits")) not in (4, 8):
            raise self.refusal(f"has quant_method {method}, and only bnb with a quant_bits of 4 or 8 can be applied")
        if bits == 8:
            return {"load_in_8bit": True}
        usual = "bfloat16" if self.dtype("torch_dtype") == "bfloat16" else "float32"
        return {
            "load_in_4bit": True,
            "bnb_4bit_quant_type": self._get("bnb_4bit_quant_type", str) or "nf4",
            "bnb_4bit_use_double_quant": self._get("bnb_4bit_use_double_quant", bool) is not False,
            "bnb_4bit_compute_dtype": self.dtype("bnb_4bit_compute_dtype") or usual,
        }

    def max_pixels(self) -> int:
        """0 is no limit."""
        return max(int(self._get("max_pixels", int) or 0), 0)

    def variables(self) -> dict[str, str]:
        """Those that `--model_kwargs` put in the environment of the training run."""
        return {name.upper(): str(value) for name, value in (self._get("model_kwargs", dict) or {}).items()}

    def prompting(self) -> dict[str, Any]:
        found = {name: self._get(name, kind) for name, kind in _PROMPT_KINDS.items()}
        return {name: value for name, value in found.items() if value is not None}

    def validation_data(self, *, strict: bool = True) -> tuple[list[str], dict[str, str] | None]:
        """The datasets, and their renamed columns. Without `strict`, whatever may rewrite their rows is passed over."""
        if datasets := self._get("val_dataset", list):
            if strict and (sources := self._dataset_plugins() or self.values.get("custom_dataset_info")):
                raise UnsupportedError(
                    f"{self.path} registers datasets with {sources}, which may rewrite their rows and is not run: "
                    "pass the rows as --val_dataset"
                )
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

    def _dataset_plugins(self) -> list[str]:
        """Those that register a dataset. Any that may do more than serve training is refused."""
        given = [self.values.get(key) or [] for key in ("external_plugins", "custom_register_path")]
        plugins = [str(name) for names in given for name in (names if isinstance(names, list) else [names])]
        return list(filter(self._registers_dataset, plugins))

    def _registers_dataset(self, plugin: str) -> bool:
        try:
            return registers_dataset(Path(os.path.expanduser(plugin)))  # noqa: PTH111
        except OpaquePluginError as error:
            if self.ignore_plugins:
                return False
            raise self.refusal(
                f"names a plugin that could change the model or the prompt, and plugins are never run: {error}. "
                "If it changes neither, pass --ignore_plugins true (in a script, ignore_plugins=True), which keeps "
                "the file's other settings"
            ) from None

    def _get(self, name: str, kind: type) -> Any:
        if (value := self.values.get(name)) is not None and not isinstance(value, kind):
            raise InvalidRequestError(f"in {self.path}, {name} must be a {kind.__name__}, not {value!r}")
        return value
