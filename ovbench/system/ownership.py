"""The one place that replaces or deletes files where users may keep their own. It touches only ovbench's."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from ovbench.system.checksums import checksum
from ovbench.system.errors import InputError
from ovbench.system.files import folder_lock, write_atomically

LEDGER_FILE = ".written-by-ovbench"

IsOwn = Callable[[str], bool]  # Whether ovbench wrote the file at this path within a folder.


class Ledger:
    """What ovbench has written into a folder, for formats that have no record of their own.

    It holds checksums, so a file that someone has edited since is theirs.
    """

    def __init__(self, folder: Path, kind: str) -> None:
        self._folder, self._kind, self._path = folder, kind, folder / LEDGER_FILE
        self._checksums: dict[str, set[str]] = {}
        for line in self._path.read_bytes().splitlines() if self._path.is_file() else ():
            with contextlib.suppress(ValueError, TypeError):
                listed_kind, name, written = json.loads(line)
                if listed_kind == kind:
                    self._checksums.setdefault(name, set()).add(written)

    @property
    def names(self) -> Collection[str]:
        return self._checksums.keys()

    def is_own(self, name: str) -> bool:
        path = self._folder / name
        return name in self._checksums and path.is_file() and checksum(path) in self._checksums[name]

    def note(self, names: Iterable[str]) -> None:
        entries = ([self._kind, name, checksum(self._folder / name)] for name in names)
        with self._path.open("a") as stream:  # Appending needs no lock.
            stream.write("".join(f"{json.dumps(entry)}\n" for entry in entries))


def require_output(path: Path) -> None:
    """For a file that the user names, before any work. It must be new, empty, or an earlier output."""
    path, given = path.resolve(), path
    if path.exists():
        is_free = path.is_file() and not path.stat().st_size
        if not (is_free or Ledger(path.parent, "output").is_own(path.name)):
            raise InputError(
                f"{given} exists, and is not an output of ovbench as it was written. "
                "Choose another file, or delete that one."
            )
    nearest = next(folder for folder in path.parents if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(f"Cannot write {given}, as {nearest} is no folder that you can write to.")


def write_output(path: Path, content: str | bytes, *, executable: bool = False) -> None:
    require_output(path)
    write_atomically(path := path.resolve(), content, executable=executable)
    with contextlib.suppress(PermissionError):  # The ledger of a shared folder may be another user's.
        Ledger(path.parent, "output").note([path.name])


def files_in(folder: Path) -> list[str]:
    """By their paths within it. A link counts as a file, and is not followed."""
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def users_files(folder: Path, is_own: IsOwn) -> list[str]:
    return [name for name in files_in(folder) if not is_own(name)]


def require_replaceable(folder: Path, names: Iterable[str], is_own: IsOwn) -> None:
    """Refuses to write these files where that would replace one of the user's."""
    for name in names:
        for path in (Path(name), *Path(name).parents[:-1]):
            is_passable = path != Path(name) and (folder / path).is_dir() and not (folder / path).is_symlink()
            if os.path.lexists(folder / path) and not is_passable and not is_own(path.as_posix()):
                raise InputError(
                    f"{folder / path} would be replaced, and ovbench did not write it as it is now. "
                    "Move it away first."
                )


def remove_own(folder: Path, names: Iterable[str], is_own: IsOwn) -> None:
    """Those of these files that are ovbench's, and the inner folders that this leaves empty."""
    for name in list(filter(is_own, names)):
        (folder / name).unlink(missing_ok=True)
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):
                (folder / parent).rmdir()


def publish(draft: Path, final: Path, is_own: IsOwn) -> None:
    """Puts a finished folder in place of ovbench's files in `final`. Others stay where they are."""
    if not final.exists():
        draft.rename(final)
        return
    # The weights come last: other processes wait for their lock, and a checksum tells of a kill in between.
    names = sorted(set(files_in(draft)) - {LEDGER_FILE}, key=lambda name: (draft / name).lstat().st_size)
    require_replaceable(final, (name for name in names if not is_copy(draft / name, final / name)), is_own)
    remove_own(final, set(files_in(final)) - {*names, LEDGER_FILE}, is_own)
    if (draft / LEDGER_FILE).exists():
        with (final / LEDGER_FILE).open("ab") as ledger:
            ledger.write((draft / LEDGER_FILE).read_bytes())
    for name in names:
        (final / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(draft / name, final / name)
    shutil.rmtree(draft)


def is_copy(one: Path, other: Path) -> bool:
    if not (one.is_file() and other.is_file()) or one.stat().st_size != other.stat().st_size:
        return False
    return checksum(one) == checksum(other)


@contextlib.contextmanager
def staged_folder(final: Path, is_own: IsOwn, *, waits: bool = True) -> Iterator[Path]:
    """A hidden folder that is published when the block ends without an error.

    It holds a lock meanwhile, so what it finds in the hidden folder was left by a killed process.
    """
    with folder_lock(final, waits=waits):
        draft = draft_of(final)
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        try:
            yield draft
            publish(draft, final, is_own)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def draft_of(final: Path) -> Path:
    return final.with_name(f".{final.name}.partial")
