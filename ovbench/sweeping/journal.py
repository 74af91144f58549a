"""What a sweep has done is its result files. A group's results appear together, by one rename."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from ovbench.results.store import INPUTS_SUFFIX, Record, RunFolder, file_name, read_records
from ovbench.system.files import draft_of, folder_lock


class Journal:
    def __init__(self, results: Path, name: str) -> None:
        self.folder = results / f"sweep-{file_name(name)}"
        self.records: dict[str, Record] = {}  # By the case's key.

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with folder_lock(self.folder):
            for unfinished in self.folder.glob(".*.partial"):
                shutil.rmtree(unfinished)
            self._take(self.folder, tidy=True)
            yield

    def read(self) -> None:
        self._take(self.folder, tidy=False)

    def new_attempt(self) -> RunFolder:
        return hidden_run_folder(self.folder)

    def publish(self, attempt: RunFolder) -> list[Record]:
        return self._take(attempt.path.rename(self.folder / attempt.run), tidy=True)

    def _take(self, folder: Path, *, tidy: bool) -> list[Record]:
        """A later result of a case replaces the earlier one."""
        records = read_records([folder])[0] if folder.exists() else []
        for record in records:
            if record.result.labels:
                earlier = self.records.get(record.result.labels.case)
                self.records[record.result.labels.case] = record
                if earlier and tidy:
                    shutil.rmtree(earlier.path.with_suffix(INPUTS_SUFFIX), ignore_errors=True)
                    earlier.path.with_suffix(".bash").unlink(missing_ok=True)
                    earlier.path.unlink()
        return records


def hidden_run_folder(parent: Path, run: str | None = None) -> RunFolder:
    """As deep as its final place, so the relative paths in its scripts hold after the rename."""
    folder = RunFolder(parent, run)
    folder.path = draft_of(folder.path)
    folder.path.mkdir(parents=True, exist_ok=True)
    return folder
