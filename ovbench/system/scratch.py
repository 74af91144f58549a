"""Temporary folders. Each is locked while its process lives, so a later command clears what a kill left."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

if sys.platform != "win32":  # There, `import ovbench` and `report` must still work.
    import fcntl

_PREFIX = "ovbench-"
_MARK = "ovbench.alive"
_LINK = "elsewhere"


@contextlib.contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """With `parent`, a hidden one there, for what is large or must be renamed into place."""
    with _locked(_PREFIX, None) as usual:
        if parent is None:
            yield usual
            return
        parent.mkdir(parents=True, exist_ok=True)
        for other in parent.glob(f".{_PREFIX}*"):
            _remove_if_dead(other)
        with _locked(f".{_PREFIX}", parent) as placed:
            (usual / _LINK).symlink_to(placed)
            yield placed


def remove_dead_scratch() -> None:
    if sys.platform == "win32":
        return
    for folder in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        _remove_if_dead(folder)


@contextlib.contextmanager
def _locked(prefix: str, parent: Path | None) -> Iterator[Path]:
    # TemporaryDirectory would go at exit, before multiprocessing has removed its own files from it.
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
    with (folder / "unlocked").open("w") as mark:
        # Where there are no locks it gets no mark, and nothing takes it for dead.
        with contextlib.suppress(OSError):
            fcntl.flock(mark, fcntl.LOCK_EX)
            (folder / "unlocked").rename(folder / _MARK)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_if_dead(folder: Path) -> None:
    with contextlib.suppress(OSError), (folder / _MARK).open("r+") as mark:
        if folder.lstat().st_uid == os.getuid():
            fcntl.flock(mark, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for link in folder.glob(f"**/{_LINK}"):
                _remove_if_dead(link.resolve())
            shutil.rmtree(folder, ignore_errors=True)
