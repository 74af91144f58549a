"""Other programs: run to their end, or kept waiting for questions. None outlives ovbench or a time limit."""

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
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from ovbench.errors import OvbenchError, ProgramFailed, Skipped, explain

QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCH_LOGS": "-torch.utils.cpp_extension",
}
CONNECTION_VARIABLE = "OVBENCH_CONNECTION"  # A worker finds its end of the connection here.
_PR_SET_PDEATHSIG = 1
_POLL_SECONDS = 0.1
_FOLLOW_SECONDS = 0.01
_deadline = contextvars.ContextVar("deadline", default=math.inf)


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
            raise OvbenchError(self._message) from None
        finally:
            _deadline.reset(outer)
            self._left = deadline - time.monotonic()


class _Overdue(Exception):
    pass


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
    with _started(command, cwd) as (process, output):
        peak, followed = None, 0
        while process.returncode is None:
            _require_time()
            peak = _peak_rss_mb(process.pid) or peak
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_FOLLOW_SECONDS if follow else _POLL_SECONDS)
            if follow:
                follow(new := _read(output, followed))
                followed += len(new)
        return Finished(process.returncode, _read(output).decode(errors="replace"), peak)


@dataclass(frozen=True)
class Worker:
    """A program that answers through `answer_calls`, and is idle in between."""

    name: str
    process: subprocess.Popen[bytes]
    connection: Connection
    output: IO[bytes]

    def call(self, method: str, *arguments: object) -> Any:
        try:
            with contextlib.suppress(ConnectionError):  # Its last words may still be there.
                self.connection.send((method, arguments))
            answer = receive(self.connection)
        except (EOFError, ConnectionError):
            exit_code, lines = self.process.wait(), self.log().strip().splitlines()
            cause = f": {lines[-1][:300]}" if lines and exit_code > 0 else "."
            raise ProgramFailed(f"{self.name} {describe_exit(exit_code)}{cause}", self.log()) from None
        if isinstance(answer, OvbenchError):
            raise answer if isinstance(answer, Skipped) else ProgramFailed(str(answer), self.log())
        return answer

    def log(self) -> str:
        return _read(self.output).decode(errors="replace")

    def peak_rss_mb(self) -> float | None:
        return _peak_rss_mb(self.process.pid)


@contextlib.contextmanager
def started_worker(name: str, command: Sequence[str], cwd: Path) -> Iterator[Worker]:
    ours, theirs = Pipe()
    with ours, theirs, _started(command, cwd, theirs.fileno()) as (process, output):
        theirs.close()
        yield Worker(name, process, ours, output)


def worker_connection() -> Connection:
    descriptor = int(os.environ.pop(CONNECTION_VARIABLE))
    os.set_inheritable(descriptor, False)  # A compiler that held it open would hide this process's death.
    return Connection(descriptor)


def answer_calls(make: Callable[[], object]) -> None:
    """In a worker: call the methods of what `make` returns, until an error or the end."""
    connection = worker_connection()
    try:
        subject = make()
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(subject, method)(*arguments))
    except Exception as error:
        connection.send(explain(error))


def receive(connection: Connection) -> Any:
    while not connection.poll(_POLL_SECONDS):
        _require_time()
    return connection.recv()


def _require_time() -> None:
    if time.monotonic() > _deadline.get():
        raise _Overdue


@contextlib.contextmanager
def _started(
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
            # Without this, a killed ovbench would leave its child timing.
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
        )
        try:
            yield process, output
        finally:
            process.kill()
            process.wait()


def _read(output: IO[bytes], start: int = 0) -> bytes:
    return os.pread(output.fileno(), os.fstat(output.fileno()).st_size - start, start)


def _peak_rss_mb(pid: int) -> float | None:
    # The usage that wait() reports would include the peak of the forking parent.
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return round(int(line.split()[1]) * 1024 / 1e6, 1)
    return None
