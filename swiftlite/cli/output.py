"""Answers and scores go to stdout, and everything else to stderr."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TextIO


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextlib.contextmanager
def own_stdout() -> Iterator[TextIO]:
    """The real stdout. Meanwhile what libraries and their processes print there, as vLLM does, goes to stderr."""
    sys.stdout.flush()
    real = os.dup(1)
    os.dup2(2, 1)
    try:
        with (
            open(real, "w", buffering=1, encoding=sys.stdout.encoding, errors="replace", closefd=False) as stdout,
            contextlib.redirect_stdout(sys.stderr),
        ):
            yield stdout
    finally:
        os.dup2(real, 1)
        os.close(real)
