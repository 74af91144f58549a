"""Reading files as people save them, and writing them whole or not at all."""

import contextlib
import functools
import hashlib
import io
import json
import math
import os
import subprocess
import uuid
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import webencodings

from ovbench.system.console import say
from ovbench.system.errors import InputError

_CHUNK_BYTES = 1 << 16

_LARGE_FILE_BYTES = 2e8


def read_lines(path: Path, longest: float = math.inf) -> Iterator[str]:
    """With LF ends, from UTF-8, or UTF-16 with a byte order mark. Longer lines come in pieces."""
    for line in _decoded_lines(path, longest):
        if "\0" in line:
            raise InputError(f"{path} is not a text file. Save it as UTF-8.")
        yield line


def _decoded_lines(path: Path, longest: float) -> Iterator[str]:
    newlines, rest = io.IncrementalNewlineDecoder(None, translate=True), ""
    try:
        with path.open("rb") as raw:
            chunks = iter(lambda: raw.read(_CHUNK_BYTES), b"")
            for text in webencodings.iter_decode(chunks, "utf-8", "strict")[0]:
                *lines, unended = newlines.decode(text).split("\n")
                for line in lines:
                    yield f"{rest}{line}\n"
                    rest = ""
                rest += unended
                if len(rest) >= longest:
                    yield rest
                    rest = ""
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the file as UTF-8.") from None
    if rest := rest + newlines.decode("", final=True):
        yield rest


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def parse_json(text: str, path: Path) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or restore the file."
        ) from None
    except RecursionError:
        raise InputError(
            f"{path} is nested too deeply to be read. Check that it is the right file."
        ) from None


def read_json_object(path: Path) -> dict[str, Any]:
    content = parse_json(read_text(path), path)
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object, in braces.")
    return content


def write_atomically(path: Path, content: str | bytes, *, executable: bool = False) -> None:
    """For ovbench's own folders. A file that the user names goes through `ownership.write_output`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if executable:
            draft.chmod(draft.stat().st_mode | 0o111)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def folder_lock(folder: Path, *, waits: bool = True) -> Iterator[None]:
    """Keep other ovbench processes from writing `folder`. The lock ends with the process."""
    import filelock

    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        held = lock.acquire(blocking=False)
    except filelock.Timeout:
        if not waits:
            raise InputError(f"Another ovbench process is writing {folder}. Choose another folder.") from None
        say(f"Waiting for another ovbench process, which holds {folder} ...")
        held = lock.acquire()
    with held:
        yield


def preload(path: Path, pinned_by: Sequence[str] = ()) -> None:
    """Bring a file into the page cache in one sweep. Faulting a mapping in is several times slower.

    Pages lie on the NUMA node that first reads them. With a command that pins, they are read anew under it.
    """
    with path.open("rb", buffering=0) as stream:
        if pinned_by:
            os.fdatasync(stream.fileno())
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            subprocess.run([*pinned_by, "cat"], stdin=stream, stdout=subprocess.DEVNULL, check=True)
            return
        chunk = bytearray(1 << 20)
        while stream.readinto(chunk):
            pass


def stamp_of(*paths: Path) -> Hashable:
    """It changes when one of the files does."""
    statuses = [path.stat() for path in paths if path.exists()]
    return tuple((status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses)


def remembered(digest: Callable[[Path], str]) -> Callable[[Path], str]:
    """While the file is unchanged, as any write moves its ctime. For a large file, also by later commands."""

    @functools.lru_cache(maxsize=4096)
    def of_version(path: Path, size: int, *version: int) -> str:
        if size < _LARGE_FILE_BYTES:
            return digest(path)
        note = cache_folder() / "digests" / hash_json([digest.__name__, size, version])[:24]
        with contextlib.suppress(OSError):
            return note.read_text()
        found = digest(path)
        with contextlib.suppress(OSError):
            write_atomically(note, found)
        return found

    @functools.wraps(digest)
    def of_path(path: Path) -> str:
        now = path.stat()
        return of_version(
            path.resolve(), now.st_size, now.st_dev, now.st_ino, now.st_mtime_ns, now.st_ctime_ns
        )

    return of_path


@remembered
def hash_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def hash_files(*paths: Path) -> str:
    """A script computes the same with sha256sum."""
    return hashlib.sha256("".join(f"{hash_file(path)}\n" for path in paths).encode()).hexdigest()


def hash_json(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def relative_path(path: Path, start: Path) -> str:
    """The way from `start` to `path` that still holds when links lead to either."""
    return os.path.relpath(path.resolve(), start.resolve())


def shown_path(path: Path) -> str:
    """The path as usable from the current folder: relative when it lies below it."""
    return os.path.abspath(path).removeprefix(os.getcwd().rstrip(os.sep) + os.sep)  # noqa: PTH100, PTH109


def telling_end(path: str, others: Collection[str]) -> str:
    """The fewest last parts of a path that none of the others ends in."""
    parts = path.split("/")
    ends = ("/".join(parts[-count:]) for count in range(1, len(parts)))
    return next((end for end in ends if not any(f"/{other}".endswith(f"/{end}") for other in others)), path)


def builtin_folder(name: str) -> Path:
    """`recipes`, `models` or `sweeps`: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parents[1]
    packaged = package / "builtin" / name
    return packaged if packaged.is_dir() else package.parent / name


def cache_folder() -> Path:
    """For what ovbench can make again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ovbench"
