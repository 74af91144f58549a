"""Result files on disk: results/<run>/<model>/<case>.json, with the script and its inputs beside it."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ovbench.results.causes import classify
from ovbench.results.exchanges import Exchange
from ovbench.results.migrations import migrated
from ovbench.results.schema import SCHEMA_VERSION, Case, Findings, Note, Result, Subject
from ovbench.system.console import warn
from ovbench.system.errors import Cause, InputError, OvbenchError, Skipped
from ovbench.system.files import read_json_object, shown_path, write_atomically
from ovbench.system.machine import this_machine

INPUTS_SUFFIX = ".inputs"
_LONGEST_NAME_PART = 60


@dataclass
class Record:
    """A result and its file."""

    path: Path
    result: Result
    exchanges: list[Exchange] = field(default_factory=list)  # They are never saved.

    @property
    def inputs_folder(self) -> Path:
        return self.path.with_suffix(INPUTS_SUFFIX)

    @property
    def shown_path(self) -> str:
        return shown_path(self.path)

    def save(self) -> None:
        write_atomically(self.path, self.result.model_dump_json(indent=1))

    def save_unfinished(self, missing: str) -> None:
        """What a kill would leave from now on. The result itself stays as it is."""
        unfinished = {
            "status": "failed",
            "reason": f"Unfinished: {missing}. Run it again.",
            "cause": Cause.INTERRUPTED,
        }
        Record(self.path, self.result.model_copy(update=unfinished)).save()

    def note(self, text: str) -> None:
        if (note := Note(text=text)) not in self.result.notes:
            self.result.notes.append(note)

    def correct(self, **keys: object) -> None:
        """Make the case say what the runtime did."""
        self.result.case = self.result.case.updated(**keys)

    def take(self, findings: Findings) -> None:
        result = self.result
        result.case, result.executed, result.gpu = findings.case, findings.executed, findings.gpu
        result.subject.weight_bytes = findings.weight_bytes or result.subject.weight_bytes
        result.notes = list(dict.fromkeys([*result.notes, *findings.notes]))

    def mark(self, error: OvbenchError | None) -> None:
        """As done, or as skipped or failed with this error."""
        status = "ok" if error is None else "skipped" if isinstance(error, Skipped) else "failed"
        cause = error.cause or classify(str(error)) if error and status == "failed" else None
        outcome = {"status": status, "reason": error and str(error), "cause": cause}
        self.result = self.result.model_copy(update=outcome)

    def end(self, error: OvbenchError | None = None) -> None:
        self.mark(error)
        self.save()


class RunFolder:
    """The results of one command. Each run has a folder of its own, so none overwrites another."""

    def __init__(self, results: Path, run: str | None = None) -> None:
        self.results = results
        self.run = run or f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"
        self.path = results / self.run
        self._taken: set[str] = set()

    def new_record(
        self, case: Case, subject: Subject, name_parts: Iterable[str], key: str | None = None
    ) -> Record:
        stem = f"{file_name(case.model)}/{'_'.join(map(file_name, name_parts))}"
        unique, copies = stem, 1
        while unique.lower() in self._taken or _holds_another(self.path / f"{unique}.json", key):
            copies += 1
            unique = f"{stem}_{copies}"
        self._taken.add(unique.lower())
        result = Result(
            key=key,
            run=self.run,
            created=datetime.now(UTC).isoformat(),
            case=case,
            subject=subject,
            machine=this_machine(),
            status="planned",
        )
        return Record(self.path / f"{unique}.json", result)


def _holds_another(path: Path, key: str | None) -> bool:
    """A run that goes on after a kill replaces only what it had not finished."""
    result = quick_result(path)
    return result is not None and result.key != key and result.cause is not Cause.INTERRUPTED


def load_records(paths: Iterable[Path]) -> list[Record]:
    paths = list(paths)
    records, problems = read_records(paths)
    report_problems(problems, paths, found_any=bool(records))
    return records


def report_problems(problems: list[str], paths: list[Path], *, found_any: bool) -> None:
    """A bad file is named, and does not sink the others."""
    if not found_any:
        raise InputError(
            problems[0]
            if problems
            else f"No results in {', '.join(map(str, paths))}. Run `ovbench run` first."
        )
    for problem in problems:
        warn(f"left out: {problem}")


def read_records(paths: Iterable[Path]) -> tuple[list[Record], list[str]]:
    """Results in the order of their making, and what is wrong with the files that hold none."""
    records, problems = [], []
    for file in find_files(paths, (".json",)):
        try:
            records.append(Record(file, quick_result(file) or validate_result(read_json_object(file), file)))
        except InputError as error:
            problems.append(str(error))
    return sorted(records, key=lambda record: record.result.created), problems


def find_files(paths: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    """Files as given, and those in folders, apart from work in progress and a case's inputs."""
    files: dict[str, Path] = {}
    for path in paths:
        if not path.exists():
            raise InputError(
                f"{path} does not exist. Give result files, or a folder that `ovbench run` wrote."
            )
        real = path.resolve()
        if not path.is_dir():
            files[str(real)] = path
        for folder, inner, names in os.walk(path):
            inner[:] = sorted(
                name for name in inner if not name.startswith(".") and not name.endswith(INPUTS_SUFFIX)
            )
            within = real / os.path.relpath(folder, path)
            files |= {
                f"{within}/{name}": Path(folder, name)
                for name in sorted(names)
                if name.lower().endswith(suffixes)
            }
    return list(files.values())


def quick_result(path: Path) -> Result | None:
    """The usual case, an intact result of this version, several times faster."""
    with contextlib.suppress(ValidationError, OSError):
        result = Result.model_validate_json(path.read_bytes())
        return result if result.schema_version == SCHEMA_VERSION else None
    return None


def validate_result(content: dict[str, Any], path: Path) -> Result:
    version = content.get("schema_version")
    if not isinstance(version, int):
        raise InputError(f"{path} is not an ovbench result. Give the files that `ovbench run` wrote.")
    if version > SCHEMA_VERSION:
        raise InputError(f"{path} has schema {version}, from a newer ovbench. Upgrade ovbench to read it.")
    try:
        return Result.model_validate(migrated(content))
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path} is damaged. Run the case again.") from None
    except ValidationError as error:
        raise InputError(
            f"{path} is damaged at '{'.'.join(map(str, error.errors()[0]['loc']))}'. Run the case again."
        ) from None


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]+", "-", text).lstrip(".-")[:_LONGEST_NAME_PART] or "model"
