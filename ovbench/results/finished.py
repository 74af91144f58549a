"""Finds finished results by their keys, and the run of a command that was killed."""

import contextlib
import fcntl
import functools
import glob
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from ovbench.results.store import Record, RunFolder, file_name, quick_result
from ovbench.system.console import say
from ovbench.system.errors import Cause, CutShort

_KEY = re.compile(rb'"key": "(\w+)"')
_OPENING_BYTES = 200


class Finished:
    """It reads only the openings of a model's files, so a large folder of results costs little."""

    def __init__(self, results: Path) -> None:
        self._paths = functools.cache(functools.partial(_paths_by_key, results))

    def find(self, model: str, key: str) -> list[Record]:
        """The newest first."""
        found = (Record(path, result) for path in self._paths(model)[key] if (result := quick_result(path)))
        ended = (record for record in found if record.result.cause is not Cause.INTERRUPTED)
        return sorted(ended, key=lambda record: record.result.created, reverse=True)


def _paths_by_key(results: Path, model: str) -> dict[str, list[Path]]:
    paths, files = defaultdict(list), f"[!.]*/{glob.escape(file_name(model))}/*.json"
    for path in itertools.chain(results.glob(files), results.glob(f"sweep-*/{files}")):
        with contextlib.suppress(OSError), path.open("rb") as stream:
            if found := _KEY.search(stream.read(_OPENING_BYTES)):
                paths[found[1].decode()].append(path)
    return paths


@contextlib.contextmanager
def run_folder(results: Path, command: str, *, afresh: bool) -> Iterator[RunFolder]:
    """A new one, unless the command with this hash left its mark on one that nobody holds now."""
    results.mkdir(parents=True, exist_ok=True)
    prefix = f".unfinished-{command}-"
    marks = [] if afresh else sorted(results.glob(f"{prefix}*"), reverse=True)
    for mark in (*marks, results / f"{prefix}{RunFolder(results).run}"):
        with mark.open("a") as held:
            try:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                if mark in marks:
                    continue
            folder = RunFolder(results, mark.name.removeprefix(prefix))
            if folder.path.exists():
                say(f"Going on with {folder.path}, which was not finished. --force starts afresh.")
            try:
                yield folder
            except BaseException as error:
                if isinstance(error, CutShort) or not folder.path.exists():
                    mark.unlink(missing_ok=True)
                raise
            mark.unlink(missing_ok=True)
            return
