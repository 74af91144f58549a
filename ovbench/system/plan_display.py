"""The progress of a command with several long steps: its plan, the step that runs, and the time left."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from ovbench.system.console import (
    QUIET_VARIABLE,
    STATUS_VARIABLE,
    format_seconds,
    printable,
    redraw,
    write_line,
)
from ovbench.system.scratch import scratch_folder

_SECONDS_BETWEEN_LOG_LINES = 8
_LEAST_SHARE_LEFT = 0.1  # Of a step that takes longer than was expected.


class PlanDisplay:
    def __init__(self, status_file: Path) -> None:
        self._file, self._steps = status_file, dict[str, float]()
        self._current, self._started = "Checking the request", time.monotonic()

    def plan(self, steps: Mapping[str, float]) -> None:
        """Their titles, with their expected seconds."""
        self._steps = dict(steps)
        if steps:
            write_line(f"This takes roughly {format_seconds(sum(steps.values()))}:")
        for number, (title, seconds) in enumerate(steps.items(), start=1):
            write_line(f"{number:3}. {title}, ~{format_seconds(seconds)}")

    def begin(self, title: str) -> None:
        self._current, self._started = title, time.monotonic()
        self._file.write_text("")

    def line(self) -> str:
        title, steps, elapsed = self._current, list(self._steps.items()), time.monotonic() - self._started
        detail = self._file.read_text("utf-8", "replace").removeprefix(title).strip(" :.")
        head = f"[{format_seconds(elapsed)}]"
        if title in (titles := [name for name, _ in steps]):
            expected, *later = (seconds for _, seconds in steps[titles.index(title) :])
            left = max(expected - elapsed, _LEAST_SHARE_LEFT * expected) + sum(later)
            head = f"[{titles.index(title) + 1}/{len(steps)}, ~{format_seconds(left)} left]"
        return f"{head} {title}" + f": {detail}" * bool(detail)


@contextlib.contextmanager
def displayed_plan() -> Iterator[PlanDisplay]:
    """A thread shows it, so it goes on while a step says nothing."""
    on_terminal, has_ended = sys.stderr.isatty(), threading.Event()

    def show() -> None:
        while not has_ended.wait(1 if on_terminal else _SECONDS_BETWEEN_LOG_LINES):
            (redraw if on_terminal else write_line)(printable(display.line()))

    with scratch_folder() as scratch, _variable(STATUS_VARIABLE, str(file := scratch / "status")):
        file.touch()
        display, thread = PlanDisplay(file), threading.Thread(target=show, daemon=True)
        thread.start()
        try:
            yield display
        finally:
            has_ended.set()
            thread.join()
            if on_terminal:
                redraw("")


def quietly() -> contextlib.AbstractContextManager[None]:
    """For work that is not the user's own: what it says only passes through the display."""
    return _variable(QUIET_VARIABLE, "1")


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
