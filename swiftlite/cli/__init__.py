"""The `swiftlite` program, also installed as `swift`."""

import difflib
import importlib
import importlib.metadata
import signal
import sys
from pathlib import Path
from typing import NoReturn

from infer_engines import __version__
from infer_engines.errors import InvalidRequestError, SwiftliteError, name_choices

# Each is a module here, with a `run` that takes the arguments and returns the exit status.
COMMANDS = {
    "infer": "Chat with a model, or answer every row of a dataset",
    "eval": "Score checkpoints or result files",
    "deploy": "Serve a model over OpenAI's HTTP API",
    "app": "Chat with a model in a browser",
    "doctor": "Show what can run on this machine",
    "plugin": "Print the path of the file for ms-swift's --external_plugins",
}


def main() -> NoReturn:
    before = signal.signal(signal.SIGTERM, _terminate)
    try:
        sys.exit(_run(*sys.argv[1:]))
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # as after `| head`
        sys.exit(128 + signal.SIGPIPE)
    except (SwiftliteError, OSError) as error:
        sys.exit(f"error: {' '.join(str(error).split())}")
    finally:
        signal.signal(signal.SIGTERM, before)


def program_name() -> str:
    """As the user typed it, since `swift` may be ms-swift's program, or not installed."""
    return name if (name := Path(sys.argv[0]).name).endswith("swiftlite") else "swift"


def _terminate(number: int, frame: object) -> NoReturn:
    """A scheduler's stop unwinds as Ctrl-C does, so that an engine's workers end too."""
    sys.exit(128 + number)


def _run(command: str = "--help", *arguments: str) -> int:
    if command in COMMANDS:
        return int(importlib.import_module(f"{__name__}.{command}").run(arguments))
    if command in ("-h", "--help"):
        print(f"usage: {program_name()} COMMAND [--help] [FLAGS]\n")
        print("Text generation for people who fine-tune language models.\n")
        print("\n".join(f"  {name:8}{purpose}" for name, purpose in COMMANDS.items()))
        print("\nWhere ms-swift is installed, other commands go to it.")
        print("Its rlhf and sample generate with swiftlite if you add --rollout_backend native.")
        return 0
    if command == "--version":
        print(f"swiftlite {__version__}")
        return 0
    if command.startswith("-") or difflib.get_close_matches(command, COMMANDS, cutoff=0.75):
        raise InvalidRequestError(f"there is no command {command!r}: {name_choices(command, COMMANDS)}")
    if not any(importlib.metadata.distributions(name="ms-swift")):
        raise InvalidRequestError(
            f"there is no command {command!r}: choose from {', '.join(COMMANDS)}, or install ms-swift for its others"
        )
    return int(importlib.import_module(f"{__name__}.ms_swift").run(command, arguments))
