"""Whether two texts give the same mathematical answer, by math-verify in a process of its own.

One answer can keep SymPy busy for ever, in C code that no thread or signal handler could interrupt.
"""

import atexit
import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import lru_cache
from typing import Any

from infer_engines.errors import SwiftliteError
from swiftlite.evaluation.math_forms import as_option
from swiftlite.evaluation.math_text import (
    Prepared,
    differ_in_half_of_day,
    final_answer,
    reference_texts,
    response_text,
    with_decimals,
)

SECONDS = 5.0  # of CPU time, so that a busy machine gives the same scores


def is_right(label: str, response: str) -> bool | None:
    """None if the time ran out."""
    label, response = _comparable(label, response)
    expected, given = final_answer(label), final_answer(response)
    if not given or expected == given:
        return bool(given)
    return not differ_in_half_of_day(expected, given) and _worker().ask(*with_decimals(label, response), is_label=True)


def same(one: str, other: str) -> bool:
    one, other = _comparable(one, other)
    if differ_in_half_of_day(final_answer(one), final_answer(other)):
        return False
    return bool(_worker().ask(*with_decimals(one, other), is_label=False))


def _comparable(one: str, other: str) -> tuple[str, str]:
    """An option such as `B) Paris` stands for its letter beside another option, and for its text beside a value."""
    first, second = as_option(final_answer(one)), as_option(final_answer(other))
    if first and second and (first.letter != second.letter or not (first.text and second.text)):
        return first.letter, second.letter
    return (
        f"<answer>{first.text}</answer>" if first and first.text else one,
        f"<answer>{second.text}</answer>" if second and second.text else other,
    )


class _Worker:
    """It starts at first use, and again after an answer that took too long. It ends with its standard input."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, first: str, response: str, *, is_label: bool) -> bool | None:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self.close()
                self._process = _start()
            process = self._process
            assert process.stdin
            assert process.stdout
            try:
                with contextlib.suppress(BrokenPipeError):
                    process.stdin.write(json.dumps([first, response, is_label, SECONDS]).encode() + b"\n")
                    process.stdin.flush()
                reply = process.stdout.readline()
            except BaseException:  # its late reply would be taken for the next one
                self.close()
                raise
            if not reply and (status := process.wait()) != -signal.SIGPROF:
                raise SwiftliteError(f"the process of the metric math ended with status {status}")
            return reply == b"1\n" if reply else None

    def close(self) -> None:
        if process := self._process:
            self._process = None
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


_workers: dict[int, _Worker] = {}  # by process id, since a forked process must not share its parent's


def _worker() -> _Worker:
    return _workers.setdefault(os.getpid(), _Worker())


atexit.register(lambda: _worker().close())


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        start_new_session=True,  # out of Ctrl-C's reach
    )


def serve() -> None:
    """The worker's main function. When its timer runs out, the kernel ends it."""
    replies = os.dup(1)
    os.dup2(2, 1)
    import math_verify

    from swiftlite.evaluation.math_values import differ

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own time limit is off
    latex = math_verify.LatexExtractionConfig()
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))

    @lru_cache(maxsize=4096)
    def parse(answer: Prepared) -> Any:
        if answer.is_formula:
            return math_verify.parse(answer.text, [latex], extraction_mode="first_match", parsing_timeout=None)
        return math_verify.parse(answer.text, [latex, math_verify.ExprExtractionConfig()], parsing_timeout=None)

    parse(Prepared(r"$\frac{x}{2}$", True))  # the first is slow, and no answer should pay for that
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        first, response, is_label, seconds = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, seconds)
        texts = reference_texts(first) if is_label else [response_text(first)]
        expected: Any = next(filter(None, map(parse, texts)), [])
        given = parse(response_text(response))
        is_equal = math_verify.verify(expected, given, timeout_seconds=None) and not differ(expected[0], given[0])
        signal.setitimer(signal.ITIMER_PROF, 0)
        os.write(replies, b"1\n" if is_equal else b"0\n")
