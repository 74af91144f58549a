"""Progress and warnings. They go to stderr, so that stdout holds results only."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

# While a plan is displayed, this process and its children write their status to this file instead.
STATUS_VARIABLE = "OVBENCH_STATUS_FILE"
QUIET_VARIABLE = "OVBENCH_STATUS_ONLY"  # Then all that they say goes there too.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_SECONDS_BETWEEN_LOG_LINES = 10.0


def printable(text: str) -> str:
    """Text from a user's file or path, unable to move the cursor or start a line."""
    return _CONTROL_CHARACTERS.sub(" ", text)


def say(message: str) -> None:
    if not (os.getenv(QUIET_VARIABLE) and _is_passed_on(message)):
        write_line(message)


def status(message: str) -> None:
    """What is being done now."""
    if not _is_passed_on(message):
        write_line(message)


def announce(work: str, seconds: float) -> None:
    """A displayed plan has times of its own, which a second estimate would contradict."""
    if not _is_passed_on(work):
        write_line(f"{work}, in roughly {format_seconds(seconds)} ...")


def _is_passed_on(message: str) -> bool:
    if file := os.getenv(STATUS_VARIABLE):
        with contextlib.suppress(OSError):
            Path(file).write_text(printable(message), "utf-8", "replace")
    return bool(file)


def write_line(message: str) -> None:
    erase_progress = "\r\x1b[K" if sys.stderr.isatty() else ""
    # One write, as `print` would let another thread's line in before the line's end.
    sys.stderr.write(f"{erase_progress}{printable(message)}\n")
    sys.stderr.flush()


def warn(message: str) -> None:
    say(f"warning: {message}")


def number(value: float, digits: int = 3) -> str:
    """At least `digits` significant digits, never an exponent for an ordinary value."""
    if value >= 1e9:
        return f"{value:.2e}"
    return f"{value:,.{max(0, digits - len(str(int(value))) + (value < 1))}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if count >= size:
            return f"{count / size:.{0 if count >= 100 * size else 1}f} {unit}"
    return f"{count / 1e3:.0f} kB"


def format_seconds(seconds: float) -> str:
    if seconds >= 7200:
        return f"{seconds / 3600:.0f} h"
    return f"{seconds:.0f} s" if seconds < 120 else f"{seconds / 60:.0f} min"


def format_time(stamp: str) -> str:
    """Of an ISO time in UTC."""
    return f"{stamp[:10]} at {stamp[11:16]} UTC"


class StatusLine:
    """One redrawn line on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        self._last_shown = time.monotonic()

    def show(self, describe: Callable[[], str], seconds_between_redraws: float = 0) -> None:
        on_terminal = sys.stderr.isatty() or STATUS_VARIABLE in os.environ
        if time.monotonic() - self._last_shown >= (
            seconds_between_redraws if on_terminal else _SECONDS_BETWEEN_LOG_LINES
        ):
            if not _is_passed_on(line := printable(describe())):
                (redraw if on_terminal else say)(line)
            self._last_shown = time.monotonic()


class Progress:
    """Counts steps of similar cost."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._started, self._line = time.monotonic(), StatusLine()
        status(f"{title} ...")

    def advance(self) -> None:
        self._done += 1
        elapsed = time.monotonic() - self._started
        if self._done == self._total:
            status(f"{self._title}: done in {format_seconds(elapsed)}")
            return
        left = with_time_left(elapsed / self._done * (self._total - self._done))
        self._line.show(lambda: f"{self._title}: {self._done}/{self._total}{left}")


def with_time_left(seconds: float) -> str:
    """Nothing where a displayed plan gives that for the whole command."""
    return "" if STATUS_VARIABLE in os.environ else f", about {format_seconds(seconds)} left"


def redraw(line: str) -> None:
    from rich.console import Console  # Only a terminal pays for the import.

    # rich's live display would hide the cursor for good when a child is killed.
    print("\r\x1b[K", end="", file=sys.stderr)
    Console(stderr=True, markup=False, highlight=False).print(line, end="", no_wrap=True, overflow="ellipsis")
