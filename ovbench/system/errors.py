"""Errors that reach the user as one message, without a traceback."""

import difflib
import errno
import os
from collections.abc import Collection, Iterable
from enum import StrEnum
from typing import Any


class Cause(StrEnum):
    """The few classes of failure, so that thousands can be counted."""

    OUT_OF_MEMORY = "out of memory"
    TIME_LIMIT = "time limit"
    DISK = "disk"
    LOST_WORKER = "lost worker"
    NO_ACCESS = "no access"
    REMOTE_CODE = "remote code"
    MISSING_PACKAGE = "missing package"
    UNSUPPORTED = "unsupported"
    BAD_SHAPE = "bad shape"
    GPU_ERROR = "GPU error"
    CRASH = "crash"
    INTERRUPTED = "interrupted"
    OTHER = "error"


class OvbenchError(Exception):
    """Work that was attempted and failed. The message names the cause and the remedy."""

    exit_code = 1

    def __init__(self, message: str, cause: Cause | None = None) -> None:
        super().__init__(message)
        self.cause = cause

    def after(self, opening: str) -> "OvbenchError":
        return OvbenchError(f"{opening} {self}", self.cause)


class InputError(OvbenchError):
    """A request that cannot be met as given."""

    exit_code = 2


class Skipped(OvbenchError):
    """This machine or model cannot run the case."""


class ProgramFailed(OvbenchError):
    def __init__(self, reason: str, log: str, cause: Cause | None = None) -> None:
        super().__init__(reason, cause)
        self.log = log


class CutShort(KeyboardInterrupt):
    """Ctrl-C during the timing, with the rows of what was measured until then."""

    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def as_known(name: str, known: Iterable[str]) -> str:
    """The known name that differs from it in letter case at most, or else the name itself."""
    alike = [choice for choice in known if choice.casefold() == name.casefold()]
    return alike[0] if alike and name not in alike else name


def require_choice(what: str, value: str, known: Iterable[str]) -> str:
    """The choice as it is spelt in `known`."""
    choices = list(known)
    if (chosen := as_known(value, choices)) not in choices:
        raise InputError(f"Unknown {what} '{value}'. {suggest(value, choices)}")
    return chosen


def require_keywords(given: Iterable[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"Unknown option '{name}'. {suggest(name, known)}")


def summarize(error: BaseException) -> str:
    """A library's exception on one line."""
    return " ".join(str(error).split())[:400] or type(error).__name__


def debugging() -> bool:
    return bool(os.environ.get("OVBENCH_DEBUG"))


def explain(error: Exception) -> OvbenchError:
    """Any exception as a message for the user."""
    if isinstance(error, OvbenchError):
        return error
    if debugging():
        import traceback

        traceback.print_exception(error)
    if isinstance(error, ModuleNotFoundError) and error.name in ("openvino", "nncf", "optimum"):
        return InputError(
            f"{error.name} is not installed, so only --engine torch and reports work here. "
            "Install ovbench with its dependencies.",
            Cause.MISSING_PACKAGE,
        )
    if type(error).__name__ == "OutOfMemoryError" or "can't allocate memory" in str(error):  # PyTorch's.
        return OvbenchError(
            "Out of memory in PyTorch. Free some, or use a smaller model, batch or context.",
            Cause.OUT_OF_MEMORY,
        )
    if "surrogates not allowed" in str(error):
        return InputError("A path or name here is not valid UTF-8, which results cannot hold. Rename it.")
    if isinstance(error, MemoryError):
        return OvbenchError(
            "Out of memory. Free some, or use a smaller model or budget.", Cause.OUT_OF_MEMORY
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return OvbenchError("The disk is full. Free some space and run the command again.", Cause.DISK)
    if isinstance(error, OSError) and error.errno == errno.E2BIG:
        return OvbenchError("The command line is too long for this system. Use --engine openvino.")
    if isinstance(error, OSError) and error.filename:
        return InputError(
            f"Cannot use {error.filename}: {error.strerror}. Check the path and its permissions."
        )
    return OvbenchError(f"{type(error).__name__}: {summarize(error)} (OVBENCH_DEBUG=1 shows where)")
