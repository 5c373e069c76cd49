"""Hands a command to ms-swift. With `--rollout_backend`, it also gets our plugin."""

import argparse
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
_OUR_KEY = re.compile(rb"""^[^#\n]*\brollout_(backend|options|url)["']?\s*:""", re.MULTILINE)
_TRUE = ("true", "t", "yes", "y", "1")


def run(command: str, arguments: Sequence[str]) -> int:
    is_in_file = leads_with_file(arguments) and _OUR_KEY.search(Path(arguments[0]).read_bytes())
    if is_in_file or any(map(_OUR_FLAG.match, arguments)):
        if command not in ("rlhf", "sample"):
            raise InvalidRequestError(f"--rollout_backend is a flag of rlhf and sample, and not of {command}")
        arguments = _with_plugin(list(arguments))
    # -P, or a folder called `swift` in the working directory would be run instead.
    return os.execv(sys.executable, [sys.executable, "-P", "-m", "swift.cli.main", command, *arguments])


def _with_plugin(arguments: list[str]) -> list[str]:
    """Our flags go into the environment, which every rank inherits."""
    if leads_with_file(arguments):
        from swift.cli.main import parse_yaml_args

        parse_yaml_args(arguments)  # in place
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name, syntax in {
        **{name: {} for name in VARIABLES},
        "external_plugins": {"nargs": "*", "default": []},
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
    check_arguments({"use_vllm": given.use_vllm.lower() in _TRUE})
    return [*rest, "--external_plugins", *given.external_plugins, str(PLUGIN)]
