"""The progress bar of a long call."""

import sys
import time
from collections.abc import Callable

from tqdm.auto import tqdm

_QUIET_SECONDS = 2.0  # unless it is asked for, a call that ends sooner shows no bar
_REDRAW_SECONDS = 0.25


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor is a thread that would outlive the engine


class Progress:
    """With `show=None`, a bar appears once a call has proved long, and only where a person would see it."""

    def __init__(self, show: bool | None, total: int | None) -> None:
        self._started = time.monotonic()
        self._next_rate = 0.0
        self._bar = None
        if show or (show is None and _is_watched()):
            delay = 0 if show else _QUIET_SECONDS
            self._bar = _Bar(
                total=total, unit="request", delay=delay, mininterval=_REDRAW_SECONDS, miniters=0, smoothing=0
            )

    def advance(self, finished: int, count_tokens: Callable[[], int]) -> None:
        if self._bar is None:
            return
        seconds = time.monotonic() - self._started
        if seconds > self._next_rate:
            self._next_rate = seconds + _REDRAW_SECONDS
            self._bar.set_postfix_str(f"{count_tokens() / seconds:.0f} tokens/s", refresh=False)
        self._bar.update(finished)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
