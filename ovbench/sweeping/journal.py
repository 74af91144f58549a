"""What a sweep has done is its result files. A group's results appear together, by one rename."""

import contextlib
import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from ovbench.results.baselines import same_work
from ovbench.results.schema import LLAMA_CPP
from ovbench.results.store import Record, RunFolder, read_records
from ovbench.sweeping.inputs import Inputs
from ovbench.sweeping.migrations import under_former_key
from ovbench.sweeping.plan import Entry, Plan, groups_of, journal_folder
from ovbench.system.files import folder_lock
from ovbench.system.ownership import Ledger, draft_of, files_in, remove_own


class Journal:
    def __init__(self, plan: Plan) -> None:
        self.folder = journal_folder(plan.keywords["results"], plan.name)
        self.inputs = Inputs(plan.keywords)
        self._plan = plan
        self.records: dict[str, Record] = {}  # By the case's key.
        self._earlier: dict[str, list[Record]] = {}  # Timings that stay, though the case was timed again.

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        with folder_lock(self.folder):
            for unfinished in self.folder.glob(".*.partial"):
                shutil.rmtree(unfinished)
            self._take(self.folder, tidy=True)
            self._find_under_former_keys()
            self._follow_baseline()
            yield

    def read(self) -> None:
        self._take(self.folder, tidy=False)
        self._find_under_former_keys()

    def open_keys(self, retry_failed: bool, *, on_this_machine: bool) -> set[str]:
        """Of the cases that are not done, and of finished timings that must take turns with one of those."""
        keys = {entry.key for entry in self._plan.entries if not self._is_done(entry, retry_failed)}
        for group in itertools.chain(
            *groups_of(entry for entry in self._plan.entries if entry.times).values()
        ):
            new = (
                entry
                for entry in group
                if entry.key in keys and not entry.skip_reason(on_this_machine=on_this_machine)
            )
            engines = {entry.planned.case.engine for entry in new}
            for entry in (entry for entry in group if engines and entry.key not in keys):
                case = entry.planned.case
                is_compared = case.engine in engines or (
                    same_work(case) and LLAMA_CPP in (case.engine, *engines)
                )
                can_run = not entry.skip_reason(on_this_machine=on_this_machine)
                if is_compared and can_run and self.records[entry.key].result.status == "ok":
                    keys.add(entry.key)
        return keys

    def _is_done(self, entry: Entry, retry_failed: bool) -> bool:
        """A case that the plan skipped is judged anew each time, as the machine may be another."""
        if (record := self.records.get(entry.key)) is None:
            return False
        result, now = record.result, self.inputs.hashes_of(entry)
        if any(getattr(result.labels, name) not in (None, digest) for name, digest in now.items() if digest):
            return False
        was_skipped_by_plan = result.status == "skipped" and not result.subject.fingerprint
        return not was_skipped_by_plan and not (retry_failed and result.status == "failed")

    def new_attempt(self) -> RunFolder:
        return hidden_run_folder(self.folder)

    def publish(self, attempt: RunFolder) -> list[Record]:
        Ledger(attempt.path, "results").note(files_in(attempt.path))
        return self._take(attempt.path.rename(self.folder / attempt.run), tidy=True)

    def _find_under_former_keys(self) -> None:
        baselines = {record.result.baseline for record in self.records.values()}
        for entry in (entry for entry in self._plan.entries if entry.key not in self.records):
            if found := under_former_key(
                self.records, entry.planned.case, entry.key_with, baselines, self._plan.keywords["seconds"]
            ):
                self.records[entry.key] = found

    def _follow_baseline(self) -> None:
        baseline = self._plan.keywords.get("baseline")
        for entry in self._plan.entries:
            for record in filter(None, [self.records.get(entry.key), *self._earlier.get(entry.key, ())]):
                if record.result.labels and record.result.rounds and record.result.baseline != baseline:
                    record.result.baseline, record.result.labels.case = baseline, entry.key
                    record.save()

    def _take(self, folder: Path, *, tidy: bool) -> list[Record]:
        """A later result of a case replaces the earlier one."""
        records = read_records([folder])[0] if folder.exists() else []
        for record in records:
            if record.result.labels:
                earlier = self.records.get(record.result.labels.case)
                self.records[record.result.labels.case] = record
                if earlier and tidy and _is_ours_to_remove(earlier, record):
                    _remove(earlier)
                elif earlier and _lies_in_its_run(earlier):
                    self._earlier.setdefault(record.result.labels.case, []).append(earlier)
        return records


def _remove(record: Record) -> None:
    """With its script and inputs, as far as they are still as they were written."""
    run, inputs = record.path.parents[1], record.inputs_folder
    beside = [record.path.with_suffix(".bash"), *(inputs / name for name in files_in(inputs))]
    record.path.unlink()
    remove_own(run, (path.relative_to(run).as_posix() for path in beside), Ledger(run, "results").is_own)


def _is_ours_to_remove(earlier: Record, later: Record) -> bool:
    """A copy that the user made is not, and neither is a measurement whose inputs are still the same."""
    if earlier.result.status == "ok" and earlier.result.labels == later.result.labels:
        return False
    return _lies_in_its_run(earlier) and earlier.result.run != later.result.run


def _lies_in_its_run(record: Record) -> bool:
    """A copy that the user made lies elsewhere."""
    return record.path.parents[1].name == record.result.run


def hidden_run_folder(parent: Path, run: str | None = None) -> RunFolder:
    """As deep as its final place, so the relative paths in its scripts hold after the rename."""
    folder = RunFolder(parent, run)
    folder.path = draft_of(folder.path)
    folder.path.mkdir(parents=True, exist_ok=True)
    return folder
