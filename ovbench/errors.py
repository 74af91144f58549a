"""Errors that reach the user as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class OvbenchError(Exception):
    """Work that was attempted and failed. The message names the cause and the remedy."""

    exit_code = 1


class InputError(OvbenchError):
    """A request that cannot be met as given."""

    exit_code = 2


class Skipped(OvbenchError):
    """This machine or model cannot run the case."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or lists them all."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def require_choice(what: str, value: str, known: Iterable[str]) -> None:
    choices = list(known)
    if value not in choices:
        raise InputError(f"Unknown {what} '{value}'. {suggest(value, choices)}")


def summarize(error: BaseException) -> str:
    """A library's exception on one line."""
    return " ".join(str(error).split())[:400] or type(error).__name__
