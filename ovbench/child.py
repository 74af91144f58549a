"""Child processes, for work that can crash or fill memory."""

import contextlib
import contextvars
import ctypes
import errno
import math
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

from ovbench.errors import InputError, OvbenchError, summarize

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")

_PR_SET_PDEATHSIG = 1
_MEMORY_POLL_SECONDS = 0.1
_FOLLOW_SECONDS = 0.01
_QUIET_LIBRARIES = {
    "TRANSFORMERS_VERBOSITY": "error",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCH_LOGS": "-torch.utils.cpp_extension",
}
_deadline = contextvars.ContextVar("deadline", default=math.inf)


@dataclass(frozen=True)
class Finished:
    exit_code: int
    output: str
    peak_rss_mb: float | None


class TimeLimit:
    """Seconds that all the children of one case may take together."""

    def __init__(self, seconds: float | None) -> None:
        self._limit = self._left = seconds or math.inf

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        deadline = time.monotonic() + self._left
        outer = _deadline.set(deadline)
        try:
            yield
        except _Overdue:
            raise OvbenchError(
                f"It passed its time limit of {self._limit:g} s. Raise --time-limit."
            ) from None
        finally:
            _deadline.reset(outer)
            self._left = deadline - time.monotonic()


class _Overdue(Exception):
    pass


def debugging() -> bool:
    return bool(os.environ.get("OVBENCH_DEBUG"))


def describe_exit(exit_code: int) -> str:
    if exit_code == -signal.SIGKILL:
        return (
            "was killed, most likely for lack of memory. Free some, or use a smaller model, batch or context"
        )
    if exit_code < 0:
        return f"crashed ({signal.Signals(-exit_code).name})"
    return f"exited with status {exit_code}"


def explain(error: Exception) -> OvbenchError:
    """Any exception as a message for the user."""
    if isinstance(error, OvbenchError):
        return error
    if debugging():
        traceback.print_exception(error)
    if isinstance(error, ModuleNotFoundError) and error.name in ("openvino", "nncf", "optimum"):
        return InputError(
            f"{error.name} is not installed, so only --engine torch and reports work here. Install ovbench "
            "with "
            "its dependencies."
        )
    if isinstance(error, MemoryError):
        return OvbenchError("Out of memory. Free some, or use a smaller model or budget.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OvbenchError("The disk is full. Free some space and run the command again.")
    if isinstance(error, OSError) and error.filename:
        return InputError(
            f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
        )
    return OvbenchError(f"{type(error).__name__}: {summarize(error)} (OVBENCH_DEBUG=1 shows where)")


def run_command(command: Sequence[str], cwd: Path, follow: Callable[[bytes], None] | None = None) -> Finished:
    """Run a program to its end, collecting its output and peak memory. `follow` gets new output often."""
    with (
        tempfile.TemporaryFile() as output,
        _started(command, cwd, output.fileno(), output.fileno()) as process,
    ):
        peak, followed = None, 0
        while process.returncode is None:
            peak = _peak_rss_mb(process.pid) or peak
            _wait(process, _FOLLOW_SECONDS if follow else _MEMORY_POLL_SECONDS)
            if follow:
                size = os.fstat(output.fileno()).st_size
                follow(os.pread(output.fileno(), size - followed, followed))
                followed = size
        output.seek(0)
        return Finished(process.returncode, output.read().decode(errors="replace"), peak)


def call_in_child(
    function: Callable[_Arguments, _Returned], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Returned:
    """Call a module-level function in a fresh interpreter. Every failure is an OvbenchError."""
    with tempfile.TemporaryDirectory(prefix="ovbench-") as scratch:
        request, reply = Path(scratch, "request"), Path(scratch, "reply")
        request.write_bytes(pickle.dumps((function, args, kwargs)))
        command = [sys.executable, "-P", "-m", "ovbench.child", str(request), str(reply)]
        # Libraries draw progress bars on stdout, which belongs to results.
        with _started(command, None, subprocess.DEVNULL, None) as process:
            while process.returncode is None:
                _wait(process, 1)
        if process.returncode != 0:
            raise OvbenchError(f"The worker process {describe_exit(process.returncode)}.")
        returned, error = pickle.loads(reply.read_bytes())
    if error:
        raise error
    return returned


def _wait(process: subprocess.Popen[bytes], seconds: float) -> None:
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        if time.monotonic() > _deadline.get():
            raise _Overdue from None


@contextlib.contextmanager
def _started(
    command: Sequence[str], cwd: Path | None, stdout: int, stderr: int | None
) -> Iterator[subprocess.Popen[bytes]]:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    process = subprocess.Popen(
        command,
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        env=_QUIET_LIBRARIES | dict(os.environ),
        # Without this, a killed ovbench would leave its child building or timing.
        preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def _peak_rss_mb(pid: int) -> float | None:
    # The usage that wait() reports would include the peak of the forking parent.
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return round(int(line.split()[1]) * 1024 / 1e6, 1)
    return None


def _serve(request: Path, reply: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if not debugging():
        warnings.simplefilter("ignore")
    outcome: tuple[object, OvbenchError | None]
    try:
        function, args, kwargs = pickle.loads(request.read_bytes())
        outcome = (function(*args, **kwargs), None)
    except Exception as error:
        outcome = (None, explain(error))
    reply.write_bytes(pickle.dumps(outcome))
    sys.stderr.flush()
    os._exit(0)  # Tearing down torch and OpenVINO takes seconds and frees nothing that matters.


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), Path(sys.argv[2]))
