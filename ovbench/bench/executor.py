"""Runs the steps of every command. Each has a key of its inputs, so none is done twice.

A build's key is its artifact's fingerprint, so an order holds only what is missing.
"""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

from ovbench.bench.planned import Planned
from ovbench.bench.request import Request
from ovbench.bench.scoring.scoring import Score
from ovbench.bench.timing.comparing import work_of
from ovbench.bench.timing.scheduler import time_trials
from ovbench.bench.timing.trial import Trial
from ovbench.results.disturbances import disturbances
from ovbench.results.finished import Finished, run_folder
from ovbench.results.rows import make_rows
from ovbench.results.schema import Note, Subject
from ovbench.results.store import Record, RunFolder, read_records
from ovbench.system.console import counted, say, warn
from ovbench.system.environment import environment_hash
from ovbench.system.errors import CutShort, as_known
from ovbench.system.files import hash_json
from ovbench.system.scratch import scratch_folder


class Executor(contextlib.ExitStack):
    """Until it closes, it holds the artifacts that are entered into it, and the source's logits."""

    is_timing = False

    def __init__(self, folder: RunFolder, request: Request, *, reuses_timings: bool = False) -> None:
        """Without `reuses_timings`, it takes over only those that its own run finished before a kill."""
        super().__init__()
        self.folder, self._request, self._reuses_timings = folder, request, reuses_timings
        self._finished = Finished(request.measures.results)
        self._borrowed: list[tuple[Score, Record]] = []
        self.places: dict[Path, None] = {}  # The run folders that hold its results.

    def measure(self, timings: Sequence[Planned] = (), scores: Sequence[Score] = ()) -> list[Record]:
        """A record for each. Those that are new read as unfinished until they are done."""
        works: dict[Hashable, list[Planned]] = {}
        for planned in timings:
            works.setdefault(work_of(planned.engine.settled(planned.case)), []).append(planned)
        timed, due = self._begin_timings(timings, list(works.values()))
        scored = [self._begin_score(score) for score in scores]
        unscored = [pair for pair in zip(scores, scored, strict=True) if pair[1].result.status == "planned"]
        if known := len(scores) - len(unscored):
            say(f"{counted(known, 'score')} with the same inputs came from the results. --force redoes that.")
        if due or unscored:
            self.keep_borrowed()
        if due:
            self._time(due)
        for score, record in unscored:
            score.run(record, self._scratch)
        records = [*timed, *scored]
        self.places |= dict.fromkeys(record.path.parents[1] for record in records)
        return records

    def keep_borrowed(self) -> None:
        """Copies the scores of other runs into this one, which then stands alone."""
        for score, record in self._borrowed:
            self.places.pop(record.path.parents[1], None)
            result, copy = record.result, score.new_record(self.folder)
            origin = Note(
                text=f"It was scored on {result.created[:10]}, from the same inputs.", kind="method"
            )
            notes = result.notes if result.is_copy else [*result.notes, origin]
            changes = {"notes": notes, "is_copy": True, "labels": None, "baseline": None}
            fresh = copy.result.model_dump(include={"run", "created"}) | {"subject": result.subject}
            record.path, record.result = copy.path, result.model_copy(update=fresh | changes)
            record.save()
            self.places[self.folder.path] = None
        self._borrowed = []

    @functools.cached_property
    def _scratch(self) -> Path:
        return self.enter_context(scratch_folder(self._request.measures.results))

    def _begin_score(self, score: Score) -> Record:
        record = next(
            (found for found in self._find(score.case.model, score.key) if found.result.status == "ok"), None
        )
        if record is None:
            record = score.new_record(self.folder)
            record.save_unfinished("it was not scored")
        elif record.result.run != self.folder.run:
            self._borrowed.append((score, record))
            if score.apply_limit(record.result):  # A verdict under another limit is a new result.
                self.keep_borrowed()
        return record

    def _begin_timings(
        self, timings: Sequence[Planned], works: Sequence[list[Planned]]
    ) -> tuple[list[Record], list[list[Trial]]]:
        """The cases of one work took turns, so they are taken over all together or not at all."""
        request, named = self._request, self._request.measures.baseline
        baseline = named and as_known(named, (planned.case.variant for planned in timings))
        subjects = {
            id(planned): planned.engine.subject(planned.case, planned.artifact) for planned in timings
        }
        keys = {id(planned): self._timing_key(planned, subjects[id(planned)]) for planned in timings}
        records = {at: record for work in works for at, record in self._timed_together(work, keys).items()}
        trials = {
            at: Trial(planned, subjects[at], keys[at], self.folder, request.workspace)
            for planned in timings
            if (at := id(planned)) not in records
        }
        for at, trial in trials.items():
            trial.result.baseline, records[at] = baseline, trial.record
        due = [[trials[id(planned)] for planned in work] for work in works if id(work[0]) in trials]
        return [records[id(planned)] for planned in timings], due

    def _timed_together(self, work: Sequence[Planned], keys: dict[int, str]) -> dict[int, Record]:
        if not (self._reuses_timings or self.folder.path.exists()):
            return {}
        runs: dict[str, dict[int, Record]] = {}
        for planned in work:
            for record in self._find(planned.case.model, keys[id(planned)]):
                result, cannot_run = record.result, planned.refusal() or planned.machine_refusal()
                if result.run == self.folder.run or (
                    self._reuses_timings and (result.status == "ok" or cannot_run)
                ):
                    runs.setdefault(result.run, {}).setdefault(id(planned), record)
        found = next((records for records in runs.values() if len(records) == len(work)), {})
        if first := next(iter(found.values()), None):
            case, day = first.result.case, first.result.created[:10]
            say(f"{case.model}, {case.workload}: these cases took turns on {day}. --force times them again.")
        return found

    def _timing_key(self, planned: Planned, subject: Subject) -> str:
        request, case = self._request, planned.engine.settled(planned.case)
        settings = (planned.engine.settings, request.workloads[str(case.workload)].settings, request.schedule)
        inputs = [part.model_dump(mode="json") for part in (case, subject, *settings)]
        asked = [request.measures.baseline, planned.pins_threads, list(request.workloads)]
        return hash_json([inputs, asked, environment_hash(case.device)])[:24]

    def _find(self, model: str, key: str) -> list[Record]:
        return [] if self._request.building.force else self._finished.find(model, key)

    def _time(self, works: Sequence[Sequence[Trial]]) -> None:
        request, self.is_timing = self._request, True
        time_trials(
            works, {name: workload.method for name, workload in request.workloads.items()}, request.schedule
        )
        self.is_timing = False
        for found in dict.fromkeys(
            found for work in works for trial in work for found in disturbances(trial.result)
        ):
            warn(found)


@contextlib.contextmanager
def executing(command: object, request: Request, *, reuses_timings: bool = False) -> Iterator[Executor]:
    """In a run of its own, or in the one in which the same `command` was killed."""
    results, force = request.measures.results, request.building.force
    with (
        run_folder(results, hash_json(repr(command))[:16], afresh=force) as folder,
        Executor(folder, request, reuses_timings=reuses_timings) as executor,
    ):
        try:
            yield executor
        except KeyboardInterrupt:
            if not executor.is_timing:
                raise
            say(f"Cut short. What was measured is in {folder.path}.")
            raise CutShort([row.flat() for row in make_rows(read_records([folder.path])[0])]) from None
    say(f"Results{' and scripts' * request.times} are in {' and '.join(map(str, executor.places))}.")
