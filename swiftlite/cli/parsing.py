"""Fills a dataclass of flags from a command line in ms-swift's style, and from a file of arguments that leads it."""

import argparse
import json
import os
import re
import typing
from collections.abc import Sequence
from dataclasses import field, fields
from pathlib import Path
from types import UnionType
from typing import Any, NoReturn, TypeVar

from infer_engines.errors import InvalidRequestError, name_choices
from infer_engines.logs import logger
from infer_engines.registry import backend_names
from swiftlite.cli import program_name
from swiftlite.data.text import expanded, read_text
from swiftlite.templates.saved_arguments import read_object

Flags = TypeVar("Flags")

_FLAG = re.compile(r"--([A-Za-z][\w-]*)(=.*)?", re.DOTALL)
_VARIABLE = re.compile("[^=\0]+\0[^\0]*")  # a name and a value that the environment can hold
_BOOLEANS = {
    **dict.fromkeys(("true", "t", "yes", "y", "1"), True),
    **dict.fromkeys(("false", "f", "no", "n", "0"), False),
}
_BACKEND_OPTIONS = "backend_options"  # the field that takes --vllm_* and the like
_EPILOG = """Flags take underscores or hyphens. A backend's options are flags with its name in front, such as
--vllm_gpu_memory_utilization 0.8."""
_INSTEAD = {
    "dataset": "use --val_dataset",
    "split_dataset_ratio": "pass the val_dataset.jsonl that ms-swift saved as --val_dataset",
    "model_type": "leave it out, since config.json says what the model is",
    "attn_impl": "leave it out, since each backend has its own attention",
    "hub_token": "set HF_TOKEN instead",
    "max_length": "use --max_model_len",
    "ckpt_dir": "use --adapters or --model",
    "external_plugins": "plugins are never run",
}


def flag(description: str, default: Any = None, *, also: Sequence[str] = ()) -> Any:
    return field(default=default, metadata={"help": description, "also": also})


def parse(kind: type[Flags], command: str, arguments: Sequence[str]) -> Flags:
    from_file = []
    if leads_with_file(arguments):
        from_file, arguments = _file_arguments(Path(arguments[0])), arguments[1:]
    parser = _Parser(kind, command)
    given = _Parser(kind, command).read(from_file) | parser.read(arguments)
    options = {name: given.pop(name) for name in sorted(given.keys() - parser.names)}
    return kind(**given, **{_BACKEND_OPTIONS: options} if options else {})


def leads_with_file(arguments: Sequence[str]) -> bool:
    first = arguments[0] if arguments else ""
    return Path(first).suffix.lower() in (".yaml", ".yml", ".json") and not first.startswith("-")


class _Parser(argparse.ArgumentParser):
    def __init__(self, kind: type, command: str) -> None:
        self._takes_options = any(spec.name == _BACKEND_OPTIONS for spec in fields(kind))
        super().__init__(
            prog=f"{program_name()} {command}",
            usage="%(prog)s [ARGUMENTS.yaml] [FLAGS]" if self._takes_options else None,
            description=kind.__doc__,
            epilog=_EPILOG if self._takes_options else None,
            allow_abbrev=False,
            argument_default=argparse.SUPPRESS,
        )
        self.names = {"help"}
        for spec in fields(kind):
            if spec.metadata:
                names = [spec.name, *spec.metadata["also"]]
                self.names.update(names)
                self.add_argument(*(f"--{name}" for name in names), help=spec.metadata["help"], **_syntax(spec.type))

    def read(self, arguments: Sequence[str]) -> dict[str, Any]:
        values, extra = self.parse_known_args([self._known(argument) for argument in arguments])
        if extra:
            raise InvalidRequestError(f"{extra[0]!r} belongs to no flag: see `{self.prog} --help`")
        return {
            name: tuple(value) if isinstance(value, list) and name in self.names else value
            for name, value in vars(values).items()
        }

    def error(self, message: str) -> NoReturn:
        raise InvalidRequestError(message.removeprefix("argument "))

    def _known(self, argument: str) -> str:
        if not (match := _FLAG.fullmatch(argument)):
            return argument
        name = match[1].replace("-", "_")
        if name not in self.names:
            if not (self._takes_options and name.startswith(tuple(f"{backend}_" for backend in backend_names()))):
                raise InvalidRequestError(f"{self.prog} has no flag --{name}: {self._hint(name)}")
            self.add_argument(f"--{name}", type=_any_value, nargs="?", const=True, help=argparse.SUPPRESS)
        return f"--{name}{match[2] or ''}"

    def _hint(self, name: str) -> str:
        hint = _INSTEAD.get(name) or name_choices(name, self.names)
        return f"see `{self.prog} --help`" if hint.startswith("choose") else hint


def _syntax(annotation: Any) -> dict[str, Any]:
    kind = typing.get_args(annotation)[0] if isinstance(annotation, UnionType) else annotation
    if typing.get_origin(kind) is tuple:
        return {"nargs": "+", "action": "extend", "metavar": "TEXT"}
    if typing.get_origin(kind) is dict:
        return {"type": _object, "metavar": "JSON"}
    if kind is bool:
        return {"type": _boolean, "nargs": "?", "const": True, "metavar": "true|false"}
    return {
        "type": expanded if kind is Path else kind,
        "metavar": {int: "N", float: "X", Path: "PATH", str: "TEXT"}[kind],
    }


def _boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise argparse.ArgumentTypeError(f"expected true or false, not {text!r}")
    return _BOOLEANS[text.lower()]


def _object(text: str) -> dict[str, Any]:
    if not isinstance(value := _any_value(text), dict):
        raise argparse.ArgumentTypeError(f"expected a JSON object, not {text!r}")
    return value


def _any_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def _file_arguments(path: Path) -> list[str]:
    if not path.is_file():
        raise InvalidRequestError(f"there is no file of arguments {path}")
    values = read_object(path) if path.suffix.lower() == ".json" else _read_yaml(path)
    variables = values.pop("ENV", None) or {}
    if not (isinstance(variables, dict) and all(_VARIABLE.fullmatch(f"{k}\0{v}") for k, v in variables.items())):
        raise InvalidRequestError(f"in {path}, ENV must be names and values")
    for name, value in variables.items():
        if os.environ.setdefault(str(name), str(value)) != str(value):
            logger.warning(f"{name} is already set, so its value in {path} is not used.")
    arguments = []
    for name, value in values.items():
        if not _FLAG.fullmatch(f"--{name}"):
            raise InvalidRequestError(f"in {path}, {name!r} is not the name of a flag")
        is_whole = isinstance(value, list) and name.startswith(tuple(backend_names()))  # one value that is a list
        for item in value if isinstance(value, list) and not is_whole else [] if value is None else [value]:
            arguments.append(f"--{name}={item if isinstance(item, str) else json.dumps(item, default=str)}")
    return arguments


def _read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    text = read_text(path)
    try:
        typed, as_typed = yaml.safe_load(text), yaml.load(text, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InvalidRequestError(f"{path} is not YAML: {error}") from None
    if not (isinstance(typed, dict) and typed.keys() == as_typed.keys()):
        raise InvalidRequestError(f"{path} must hold the names of flags and their values")
    # Each flag reads its own text, so that YAML does not turn the stop word `no` into False.
    return {
        name: value if isinstance(value, dict | None) or name.startswith(tuple(backend_names())) else as_typed[name]
        for name, value in typed.items()
    }
