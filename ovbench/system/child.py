"""Calls a function in a child process, for work that can crash or fill memory."""

import contextlib
import functools
import gc
import multiprocessing
import multiprocessing.util
import os
import pickle
import signal
import sys
import tempfile
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import ParamSpec, TypeVar

from ovbench.system.errors import OvbenchError, debugging, explain
from ovbench.system.machine import usable_cpus
from ovbench.system.processes import QUIET_LIBRARIES, cause_of_exit, describe_exit, receive
from ovbench.system.scratch import scratch_folder

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")
_starting = threading.Lock()
# NumPy's threads take turns with those of PyTorch or an engine, so idle ones must soon stop spinning.
_SHORT_SPIN_POWER, _SHORT_SPIN_COUNT = "12", "5000"
_HUGE_PAGES = {
    "THP_MEM_ALLOC_ENABLE": "1"
}  # Page faults take a quarter of the time of PyTorch's large tensors.
_LONGEST_SOCKET_FOLDER = 48  # A socket's whole path has at most 103 bytes.


def call_in_child(
    function: Callable[_Arguments, _Returned], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Returned:
    """Call a module-level function in a fresh process. Every failure is an OvbenchError."""
    call = pickle.dumps((function, args, kwargs))  # Its imports must wait for the environment.
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, Connection(os.dup(2)) as stderr, scratch_folder() as scratch:
        threads = {"OPENBLAS_NUM_THREADS": os.getenv("OMP_NUM_THREADS", str(usable_cpus()))}
        usual = QUIET_LIBRARIES | threads | _HUGE_PAGES | {"OPENBLAS_THREAD_TIMEOUT": _SHORT_SPIN_POWER}
        arguments = (theirs, stderr, usual | dict(os.environ) | {"TMPDIR": str(scratch)})
        process = multiprocessing.get_context("forkserver").Process(target=_serve, args=arguments)
        with _starting, _apart_from_the_caller():
            process.start()
        theirs.close()
        try:
            ours.send_bytes(call)
            returned, error = receive(ours)
        except (EOFError, ConnectionError):
            process.join()
            code = process.exitcode or 0
            raise OvbenchError(f"The worker process {describe_exit(code)}.", cause_of_exit(code)) from None
        finally:
            process.kill()
            process.join()
    if error:
        raise error
    return returned


@contextlib.contextmanager
def _apart_from_the_caller() -> Iterator[None]:
    """multiprocessing would run the caller's script again, import from the current folder, refuse a pool's
    worker, and fail in a deep temporary folder."""
    caller = multiprocessing.current_process()
    before = (sys.modules["__main__"], caller.daemon, tempfile.gettempdir(), os.getenv("PYTHONSAFEPATH", ""))
    during = (types.ModuleType("__main__"), False, _socket_folder(os.getpid()), "1")
    sys.modules["__main__"], caller.daemon, tempfile.tempdir, os.environ["PYTHONSAFEPATH"] = during
    try:
        yield
    finally:
        sys.modules["__main__"], caller.daemon, tempfile.tempdir, os.environ["PYTHONSAFEPATH"] = before


@functools.cache
def _socket_folder(_process: int) -> str:
    """It lasts as long as this process, and goes just after multiprocessing has removed its own files."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
    stack = contextlib.ExitStack()
    multiprocessing.util.Finalize(None, stack.close, exitpriority=-200)
    return str(stack.enter_context(scratch_folder(None if is_short else Path("/tmp"))))


def _serve(connection: Connection, stderr: Connection, environment: dict[str, str]) -> None:
    # The fork server has the environment and the output of the first call, and these may have changed.
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = None
    gc.freeze()  # What the fork server holds is no garbage.
    os.dup2(stderr.fileno(), 2)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Libraries draw progress bars where results belong.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_the_caller, daemon=True).start()
    if not debugging():
        warnings.simplefilter("ignore")
    outcome: tuple[object, OvbenchError | None]
    try:
        function, args, kwargs = connection.recv()
        outcome = (function(*args, **kwargs), None)
    except Exception as error:
        outcome = (None, explain(error))
    sys.stderr.flush()
    connection.send(outcome)


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Collecting garbage takes a fifth of the time that the heavy libraries need to load."""
    os.environ.setdefault("GOMP_SPINCOUNT", _SHORT_SPIN_COUNT)  # PyTorch reads it as it loads.
    gc.collect()  # What is garbage now must not be frozen.
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _end_with_the_caller() -> None:
    if caller := multiprocessing.parent_process():
        caller.join()
        os._exit(1)
