"""A program that stays loaded, and answers calls."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

import psutil

from ovbench.system import memory
from ovbench.system.errors import OvbenchError, ProgramFailed, Skipped, explain
from ovbench.system.processes import (
    CONNECTION_VARIABLE,
    Check,
    cause_of_exit,
    checking,
    describe_exit,
    output_of,
    receive,
    started,
)

_IDLE_SECONDS = 45  # A worker that is asked something and uses no CPU for this long has hung.
_SPINNING_SECONDS = 0.004


@dataclass
class Worker:
    """A program that answers through `answer_calls`, and is idle in between."""

    name: str
    process: subprocess.Popen[bytes]
    connection: Connection
    output: IO[bytes]
    find_cause: Callable[[str], str | None]  # Of a failure, in its output.
    _mapped_mb: float = 0  # When its reads began to be watched.

    def call(self, method: str, *arguments: object) -> Any:
        try:
            with contextlib.suppress(ConnectionError):  # Its last words may still be there.
                self.connection.send((method, arguments))
            self.process.send_signal(signal.SIGCONT)
            with checking(self._hang_check()):
                answer = receive(self.connection)
        except (EOFError, ConnectionError):
            exit_code = self.process.wait()
            said = f": {found}" if exit_code > 0 and (found := self.find_cause(self.log())) else "."
            raise ProgramFailed(
                f"{self.name} {describe_exit(exit_code)}{said}", self.log(), cause_of_exit(exit_code)
            ) from None
        if isinstance(answer, OvbenchError):
            raise (
                answer
                if isinstance(answer, Skipped)
                else ProgramFailed(str(answer), self.log(), answer.cause)
            )
        return answer

    def pause(self) -> None:
        """Until the next call. An idle runtime's threads would spin, and slow whoever runs next."""
        if sys.platform == "linux":  # Elsewhere it would stay stopped if ovbench were killed.
            self.process.send_signal(signal.SIGSTOP)
        else:
            time.sleep(_SPINNING_SECONDS)

    def own_memory(self) -> int:
        """Apart from mapped files, which the system can take back."""
        with contextlib.suppress(psutil.Error):
            held = psutil.Process(self.process.pid).memory_info()
            return int(held.rss - getattr(held, "shared", 0))
        return 0

    def file_bytes_in_huge_pages(self) -> int | None:
        with contextlib.suppress(OSError):
            found = re.search(
                r"FilePmdMapped: +(\d+)", Path(f"/proc/{self.process.pid}/smaps_rollup").read_text()
            )
            return int(found[1]) << 10 if found else None
        return None

    def _hang_check(self) -> Check:
        last = (0.0, 0.0)  # When its CPU time last changed, and to what.

        def check(waited: float) -> None:
            nonlocal last
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self.process.pid)
                used = sum(sum(part.cpu_times()[:4]) for part in (process, *process.children(recursive=True)))
                if used != last[1] or process.status() == psutil.STATUS_DISK_SLEEP:
                    last = (waited, used)
                elif waited - last[0] > _IDLE_SECONDS:
                    raise ProgramFailed(
                        f"{self.name} hung: it did nothing for {_IDLE_SECONDS} s.", self.log()
                    )

        return check

    def log(self) -> str:
        return output_of(self.output).decode(errors="replace")

    def peak_rss_mb(self, *, reads_all: bool) -> float | None:
        """After its timing. It leaves out the mapped weights that it does not read."""
        peak = memory.peak_mb(self.process.pid)
        return peak and round(peak - self.idle_mb(reads_all=reads_all), 1)

    def idle_mb(self, *, reads_all: bool) -> float:
        """With those that the system has taken back, as when other cases needed the room."""
        taken_back = max(0, self._mapped_mb - memory.mapped_mb(self.process.pid))
        return taken_back + float(self.call("idle_mb", reads_all))

    def watch_reads(self) -> None:
        self._mapped_mb = memory.mapped_mb(self.process.pid)
        memory.watch_reads(self.process.pid)


def _last_line(log: str) -> str | None:
    return log.strip().rpartition("\n")[2][:300] or None


@contextlib.contextmanager
def started_worker(
    name: str, command: Sequence[str], cwd: Path, find_cause: Callable[[str], str | None] = _last_line
) -> Iterator[Worker]:
    ours, theirs = Pipe()
    with ours, theirs, started(command, cwd, theirs.fileno()) as (process, output):
        theirs.close()
        yield Worker(name, process, ours, output, find_cause)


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
