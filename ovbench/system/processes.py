"""Starts other programs and waits for them. None outlives ovbench or a time limit."""

import contextlib
import contextvars
import ctypes
import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from ovbench.system.errors import Cause, OvbenchError
from ovbench.system.memory import peak_mb

QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCH_LOGS": "-torch.utils.cpp_extension",
}
CONNECTION_VARIABLE = "OVBENCH_CONNECTION"  # A worker finds its end of the connection here.
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_FOLLOW_SECONDS = 0.01
_POLLS_BETWEEN_CHECKS = 5
_deadline = contextvars.ContextVar("deadline", default=math.inf)

Check = Callable[[float], None]  # Given the seconds of waiting so far, it may raise.
_checks = contextvars.ContextVar[tuple[Check, ...]]("checks", default=())


@dataclass(frozen=True)
class Finished:
    exit_code: int
    output: str
    peak_rss_mb: float | None


class TimeLimit:
    """Seconds that all the children of one case may take together."""

    def __init__(self, seconds: float | None, message: str = "") -> None:
        self._left = seconds or math.inf
        self._message = message or f"It passed its time limit of {self._left:g} s. Raise --time-limit."

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        deadline = time.monotonic() + self._left
        outer = _deadline.set(deadline)
        try:
            yield
        except _Overdue:
            raise OvbenchError(self._message, Cause.TIME_LIMIT) from None
        finally:
            _deadline.reset(outer)
            self._left = deadline - time.monotonic()


class _Overdue(Exception):
    pass


def cause_of_exit(exit_code: int) -> Cause | None:
    return Cause.OUT_OF_MEMORY if exit_code == -signal.SIGKILL else Cause.CRASH if exit_code < 0 else None


def describe_exit(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return (
            "was killed, most likely for lack of memory. Free some, or use a smaller model, batch or context"
        )
    if exit_code < 0:
        return f"crashed ({signal.Signals(-exit_code).name})"
    return f"exited with status {exit_code}"


def run_command(command: Sequence[str], cwd: Path, follow: Callable[[bytes], None] | None = None) -> Finished:
    """Run a program to its end, collecting its output and peak memory. `follow` gets new output often."""
    with started(command, cwd) as (process, output):
        peak, followed = None, 0
        while process.returncode is None:
            require_time()
            peak = peak_mb(process.pid) or peak
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_FOLLOW_SECONDS if follow else _POLL_SECONDS)
            if follow:
                follow(new := output_of(output, followed))
                followed += len(new)
        return Finished(process.returncode, output_of(output).decode(errors="replace"), peak)


def receive(connection: Connection) -> Any:
    polls = 0  # They are counted, so that the time under Ctrl-Z is no waiting.
    require_time()
    while not connection.poll(_POLL_SECONDS):
        require_time()
        polls += 1
        for check in _checks.get() if polls % _POLLS_BETWEEN_CHECKS == 0 else ():
            check(polls * _POLL_SECONDS)
    return connection.recv()


@contextlib.contextmanager
def checking(check: Check) -> Iterator[None]:
    """It is called now and then while a child's answer is awaited."""
    outer = _checks.set((*_checks.get(), check))
    try:
        yield
    finally:
        _checks.reset(outer)


def require_time() -> None:
    if time.monotonic() > _deadline.get():
        raise _Overdue


@contextlib.contextmanager
def started(
    command: Sequence[str], cwd: Path, *connection: int
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes]]]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    told = {CONNECTION_VARIABLE: str(connection[0])} if connection else {}
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            command,
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            pass_fds=connection,
            env=QUIET_LIBRARIES | dict(os.environ) | told,
            # Linux hangs up on a group with a paused member, once the shell that started it has left.
            process_group=0 if connection else None,
            # Without this, a killed ovbench would leave its child timing.
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
        )
        try:
            yield process, output
        finally:
            if connection and process.returncode is None:  # Ctrl-C does not reach what a worker started.
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGKILL)
            process.kill()
            process.wait()


def output_of(output: IO[bytes], start: int = 0) -> bytes:
    return os.pread(output.fileno(), os.fstat(output.fileno()).st_size - start, start)
