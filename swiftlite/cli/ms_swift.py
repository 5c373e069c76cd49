"""Hands a command to ms-swift. With `--rollout_backend`, it also gets our plugin."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from infer_engines.errors import InvalidRequestError
from swiftlite.cli.parsing import leads_with_file
from swiftlite.integrations.ms_swift import PLUGIN
from swiftlite.integrations.ms_swift.settings import VARIABLES, RolloutSettings, check_arguments

_OUR_FLAG = re.compile(r"--rollout[-_](backend|options|url)(=|$)")
_TRUE = ("true", "t", "yes", "y", "1")


def run(command: str, arguments: Sequence[str]) -> int:
    in_file = _flags_in(Path(arguments[0])) if leads_with_file(arguments) else []
    if any(map(_OUR_FLAG.match, [*in_file, *arguments])):
        if command not in ("rlhf", "sample"):
            raise InvalidRequestError(f"--rollout_backend is a flag of rlhf and sample, and not of {command}")
        arguments = _with_plugin(list(arguments))
    # -P, or a folder called `swift` in the working directory would be run instead.
    return os.execv(sys.executable, [sys.executable, "-P", "-m", "swift.cli.main", command, *arguments])


def _flags_in(file: Path) -> list[str]:
    import yaml

    try:
        values = (json.loads if file.suffix.lower() == ".json" else yaml.safe_load)(file.read_bytes())
    except (OSError, ValueError, yaml.YAMLError):  # ms-swift reads it next, and says what is wrong
        return []
    return [f"--{name}" for name in values] if isinstance(values, dict) else []


def _with_plugin(arguments: list[str]) -> list[str]:
    """Our flags go into the environment, which every rank inherits."""
    if leads_with_file(arguments):
        from swift.cli.main import parse_yaml_args

        parse_yaml_args(arguments)  # in place
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, syntax in {
        **{name: {} for name in VARIABLES},
        **{name: {"nargs": "+"} for name in ("vllm_server_host", "vllm_server_base_url")},
        "vllm_mode": {},
        "custom_register_path": {"nargs": "*", "default": []},
        "use_vllm": {"nargs": "?", "const": "true", "default": "false"},
    }.items():
        parser.add_argument(f"--{name}", f"--{name.replace('_', '-')}", **syntax)  # type: ignore[arg-type]
    try:
        given, rest = parser.parse_known_args(arguments)
    except argparse.ArgumentError as error:
        raise InvalidRequestError(str(error).removeprefix("argument ")) from None
    os.environ.update({variable: text for name, variable in VARIABLES.items() if (text := getattr(given, name))})
    # Now, since ms-swift is slow to start, and waits for a vLLM server as it reads its arguments.
    RolloutSettings.read()
    check_arguments(vars(given) | {"use_vllm": given.use_vllm.lower() in _TRUE})
    # With --external_plugins, ms-swift would leave out the plugins of a checkpoint's args.json.
    return [*rest, "--custom_register_path", *given.custom_register_path, str(PLUGIN)]
