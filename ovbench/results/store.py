"""Result files on disk: results/<run>/<model>/<case>.json, with the script and its inputs beside it."""

import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from pydantic import ValidationError

from ovbench.console import warn
from ovbench.errors import InputError
from ovbench.files import read_json_object, write_atomically
from ovbench.machine import this_machine
from ovbench.results.schema import SCHEMA_VERSION, Case, Result, Subject

INPUTS_SUFFIX = ".inputs"
_LONGEST_NAME_PART = 60


@dataclass
class Record:
    """A result and its file."""

    path: Path
    result: Result

    def save(self) -> None:
        write_atomically(self.path, self.result.model_dump_json(indent=1))

    def note(self, note: str) -> None:
        if note not in self.result.notes:
            self.result.notes.append(note)

    def correct(self, **keys: object) -> None:
        """Make the case say what the runtime did."""
        self.result.case = self.result.case.model_copy(update=keys)

    def end(self, status: str, reason: str | None = None) -> None:
        self.result = self.result.model_copy(update={"status": status, "reason": reason})
        self.save()


class RunFolder:
    """The results of one command. Each run has a folder of its own, so none overwrites another."""

    def __init__(self, results: Path) -> None:
        self.results = results
        self.run = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self.path = results / self.run
        self._taken: set[str] = set()

    def new_record(self, case: Case, subject: Subject, name_parts: Iterable[str]) -> Record:
        stem = f"{_file_name(case.model)}/{'_'.join(map(_file_name, name_parts))}"
        unique, copies = stem, 1
        while unique.lower() in self._taken:
            copies += 1
            unique = f"{stem}_{copies}"
        self._taken.add(unique.lower())
        result = Result(
            run=self.run,
            created=datetime.now(UTC).isoformat(),
            case=case,
            subject=subject,
            machine=this_machine(),
            status="planned",
        )
        return Record(self.path / f"{unique}.json", result)


def load_records(paths: Iterable[Path]) -> list[Record]:
    """Results in the order of their making. A bad file is named, and does not sink the others."""
    paths = list(paths)
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(
                f"{path} does not exist. Give result files, or a folder that `ovbench run` wrote."
            )
        found = (
            sorted(file for file in path.rglob("*.json") if file.parent.suffix != INPUTS_SUFFIX)
            if path.is_dir()
            else [path]
        )
        files |= {file.resolve(): file for file in found}
    records, problems = [], []
    for file in files.values():
        try:
            records.append(Record(file, _read_result(file)))
        except InputError as error:
            problems.append(str(error))
    if not records:
        raise InputError(
            problems[0]
            if problems
            else f"No results in {', '.join(map(str, paths))}. Run `ovbench run` first."
        )
    for problem in problems:
        warn(f"left out: {problem}")
    return sorted(records, key=lambda record: record.result.created)


def is_result_file(path: Path) -> bool:
    try:
        return "schema_version" in read_json_object(path)
    except InputError:
        return False


def _read_result(path: Path) -> Result:
    content = read_json_object(path)
    version = content.get("schema_version")
    if not isinstance(version, int):
        raise InputError(f"{path} is not an ovbench result. Give the files that `ovbench run` wrote.")
    if version > SCHEMA_VERSION:
        raise InputError(f"{path} has schema {version}, from a newer ovbench. Upgrade ovbench to read it.")
    try:
        return Result.model_validate(content)
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged at '{'.'.join(map(str, error.errors()[0]['loc']))}'. Run the case again."
        ) from None


def _file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).lstrip(".-")[:_LONGEST_NAME_PART] or "model"
