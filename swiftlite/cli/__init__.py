"""The `swiftlite` program, also installed as `swift`."""

import sys

import typer

from infer_engines.errors import SwiftliteError
from swiftlite.cli.doctor import doctor
from swiftlite.cli.infer import infer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(infer)
app.command()(doctor)


@app.callback()
def _describe() -> None:
    """Text generation for people who fine-tune language models."""


def main() -> None:
    try:
        app()
    except (SwiftliteError, OSError) as error:
        sys.exit(f"error: {error}")
