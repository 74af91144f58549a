"""Keeps a variant from being replaced or deleted while it is measured.

The lock is on the weights themselves, so it works in a folder that is read-only, and ends with the process.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ovbench.artifacts.variant import MODEL_XML, Variant
from ovbench.system.console import say
from ovbench.system.errors import InputError


@contextlib.contextmanager
def held(folder: Path) -> Iterator[Variant]:
    """The variant, verified. Any number of processes may hold it."""
    Variant.open(folder)  # It names what is missing.
    with held_file(_weights_of(folder)):
        variant = Variant.open(folder)
        variant.verify()
        yield variant


@contextlib.contextmanager
def held_file(weights: Path) -> Iterator[None]:
    while True:
        with weights.open("rb") as stream:
            if not _lock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB):
                say(f"Waiting for another ovbench process, which is replacing {weights.parent} ...")
                _lock(stream, fcntl.LOCK_SH)
            if weights.exists() and os.path.samestat(weights.stat(), os.fstat(stream.fileno())):
                yield
                return


@contextlib.contextmanager
def unused(folder: Path) -> Iterator[None]:
    """For replacing or deleting it. That is refused while it is held, as a run can take hours."""
    with contextlib.ExitStack() as stack:
        if (weights := _weights_of(folder)).is_file():
            stream = stack.enter_context(weights.open("rb"))
            if not _lock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB):
                raise InputError(
                    f"{folder} is in use by another ovbench process. "
                    "Wait for that to end, or build beside it with --name."
                )
        yield


def _weights_of(folder: Path) -> Path:
    of_ir = (folder / MODEL_XML).with_suffix(".bin")
    return of_ir if of_ir.exists() else next(folder.glob("*.gguf"), of_ir)


def _lock(stream: IO[bytes], kind: int) -> bool:
    try:
        fcntl.flock(stream, kind)
    except BlockingIOError:
        return False
    except OSError:  # This file system has no such locks. `Variant.require_unchanged` still tells.
        pass
    return True
