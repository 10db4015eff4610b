"""Messages and progress. Both go to standard error, which leaves standard output to results."""

import ctypes
import io
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from functools import cache
from pathlib import Path
from typing import Self, TypeVar

T = TypeVar("T")
_SECONDS_BETWEEN_LOG_LINES = 30.0
_OUTPUT_DESCRIPTORS = (1, 2)


@cache
def say_once(message: str) -> None:
    """For a warning about an input that several stages read."""
    say(message)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def quiet() -> AbstractContextManager[object]:
    """Hides messages and progress inside the block."""
    return redirect_stderr(io.StringIO())


@contextmanager
def silenced_native_output() -> Iterator[None]:
    """Hides what native libraries print inside the block."""
    saved = {descriptor: os.dup(descriptor) for descriptor in _OUTPUT_DESCRIPTORS}
    try:
        with Path(os.devnull).open("wb") as devnull:
            for descriptor in saved:
                os.dup2(devnull.fileno(), descriptor)
            yield
    finally:
        ctypes.CDLL(None).fflush(None)  # C holds back what it prints to a pipe or a file.
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def clock(seconds: float) -> str:
    """A duration as minutes and seconds, such as 12:05."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes}:{rest:02d}"


class Progress:
    """A bar with the time left on a terminal, and an occasional plain line in a log."""

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        from rich.console import Console
        from rich.progress import Progress as Bar

        self._title = title
        self._total = total
        self._done_at_start = done
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._bar = Bar(console=Console(stderr=True), disable=not sys.stderr.isatty(), speed_estimate_period=300)
        self._task = self._bar.add_task(title, total=total, completed=done)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def update(self, done: int, note: str = "") -> None:
        self._bar.update(self._task, completed=done, description=f"{self._title} {note}")
        now = time.monotonic()
        line_is_due = now - self._last_log_time > _SECONDS_BETWEEN_LOG_LINES
        if self._bar.disable and line_is_due and done > self._done_at_start:
            seconds_each = (now - self._start_time) / (done - self._done_at_start)
            seconds_left = seconds_each * (self._total - done)
            say(f"{self._title}: {done}/{self._total}, {clock(seconds_left)} left {note}".rstrip())
            self._last_log_time = now


def track(items: Iterable[T], title: str, total: int) -> Iterator[T]:
    """Yields `items`, and shows progress meanwhile."""
    with Progress(title, total) as progress:
        for done, item in enumerate(items, 1):
            yield item
            progress.update(done)
