"""Calls a function in a child process, for work that can crash or fill memory."""

import contextlib
import multiprocessing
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
from typing import ParamSpec, TypeVar

from ovbench.errors import OvbenchError, debugging, explain
from ovbench.system.processes import QUIET_LIBRARIES, describe_exit, receive

_Arguments = ParamSpec("_Arguments")
_Returned = TypeVar("_Returned")
_starting = threading.Lock()
_LONGEST_SOCKET_FOLDER = 64  # A socket's whole path has at most 103 bytes.


def call_in_child(
    function: Callable[_Arguments, _Returned], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Returned:
    """Call a module-level function in a fresh process. Every failure is an OvbenchError."""
    call = pickle.dumps((function, args, kwargs))  # Its imports must wait for the environment.
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, Connection(os.dup(2)) as stderr:
        arguments = (theirs, stderr, QUIET_LIBRARIES | dict(os.environ))
        process = multiprocessing.get_context("forkserver").Process(target=_serve, args=arguments)
        with _starting, _apart_from_the_caller():
            process.start()
        theirs.close()
        try:
            ours.send_bytes(call)
            returned, error = receive(ours)
        except (EOFError, ConnectionError):
            process.join()
            raise OvbenchError(f"The worker process {describe_exit(process.exitcode or 0)}.") from None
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
    short = before[2] if len(os.fsencode(before[2])) <= _LONGEST_SOCKET_FOLDER else "/tmp"
    during = (types.ModuleType("__main__"), False, short, "1")
    sys.modules["__main__"], caller.daemon, tempfile.tempdir, os.environ["PYTHONSAFEPATH"] = during
    try:
        yield
    finally:
        sys.modules["__main__"], caller.daemon, tempfile.tempdir, os.environ["PYTHONSAFEPATH"] = before


def _serve(connection: Connection, stderr: Connection, environment: dict[str, str]) -> None:
    # The fork server has the environment and the output of the first call, and these may have changed.
    os.environ.clear()
    os.environ.update(environment)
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


def _end_with_the_caller() -> None:
    if caller := multiprocessing.parent_process():
        caller.join()
        os._exit(1)
