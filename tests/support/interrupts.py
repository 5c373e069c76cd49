"""Sends Ctrl-C at chosen points of a call, with no timer.

Python runs a signal's handler as a function begins or resumes, and after a call into C. A profile function sees both.
"""

import dis
import gc
import os
import random
import signal
import sys
from collections import Counter
from itertools import islice
from pathlib import Path
from unittest import mock

# A seeded choice of points is tried. To try them all: SWIFTLITE_TEST_INTERRUPTS=100000
_COUNT = int(os.environ.get("SWIFTLITE_TEST_INTERRUPTS", "0"))
_SHARED_BY_THREADS = {"threading", "_base", "thread", "contextlib", "futures", "commands", "loop", "background"}


def check_after_interrupts(call, check, count):
    """Interrupts `call` at `count` points, or at all that it has. `check` follows every call, and readies the next.

    Where threads race, a call need not come by a point that an earlier one did, so only what lands is counted.
    Returns the points at which an interrupt was lost, other than in a finalizer, from which Python raises nothing.
    """
    call()  # what is imported or cached once is not seen again
    check()
    visits = Counter()
    _profiled(call, lambda place: visits.update([place]))
    check()
    errors, lost = [], []  # the errors are kept, as a notebook keeps the last traceback and all that is in it
    for point in _points(visits):
        print(point)
        try:
            if _interrupt(call, point):
                lost.append(point)
        except KeyboardInterrupt as error:
            errors.append(error)
        check()
        if len(errors) == (_COUNT or count):
            break
    assert errors, "the call swallowed every interrupt"
    return lost


def _points(visits):
    """Three in four lie in code that threads share. A point is a place, and the number of a visit to it."""
    chance, places = random.Random(0), sorted(visits)
    chance.shuffle(places)
    shared = iter([place for place in places if Path(place[1][0]).stem in _SHARED_BY_THREADS])
    order = dict.fromkeys(each for place in places for each in (*islice(shared, 3), place))
    return [(place, chance.randint(1, visits[place])) for place in order]


def _interrupt(call, point):
    """Raises the `KeyboardInterrupt`, or returns whether one was lost."""
    wanted, visits_left = point

    def visit(place):
        nonlocal visits_left
        if place == wanted and not (visits_left := visits_left - 1):
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    unraisable = []
    with mock.patch("sys.unraisablehook", lambda report: unraisable.append(report.exc_type)):
        _profiled(call, visit)
    return not visits_left and KeyboardInterrupt not in unraisable


def _profiled(call, visit):
    def profile(frame, event, _):
        begins = event == "call" and dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RESUME"
        if (begins or event == "c_return") and frame.f_code.co_filename != __file__:
            frames = frame, frame.f_back, frame.f_back.f_back
            visit((event, *((each.f_code.co_filename, each.f_lineno or 0, each.f_lasti) for each in frames)))

    gc.disable()  # a collection would add points of its own
    sys.setprofile(profile)
    try:
        call()
    finally:
        sys.setprofile(None)
        gc.enable()
