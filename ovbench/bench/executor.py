"""Runs the steps of every command. Each has a key of its inputs, so none is done twice.

A build's key is its artifact's fingerprint, so an order holds only what is missing.
"""

import contextlib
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
from ovbench.results.schema import Note
from ovbench.results.store import Record, RunFolder, read_records
from ovbench.system.console import counted, say, status, warn
from ovbench.system.environment import environment_hash
from ovbench.system.errors import CutShort, as_known
from ovbench.system.files import hash_json


class Executor(contextlib.ExitStack):
    """Until it closes, it holds the artifacts that are entered into it."""

    is_timing = False
    joins_all = False  # Whether the cases of all models and caches take turns against the first baseline.

    def __init__(self, folder: RunFolder, request: Request, *, reuses_timings: bool = False) -> None:
        """Without `reuses_timings`, it takes over only those that its own run finished before a kill."""
        super().__init__()
        self.folder, self._request, self._reuses_timings = folder, request, reuses_timings
        self._finished = Finished(request.measures.results)
        self._borrowed: list[tuple[Score, Record]] = []
        self.places: dict[Path, None] = {}  # The run folders that hold its results.

    def measure(
        self, timings: Sequence[Planned] = (), scores: Sequence[Score] = (), request: Request | None = None
    ) -> list[Record]:
        """A record for each. Those that are new read as unfinished until they are done.

        With `request`, its settings hold from now on.
        """
        self._request = request or self._request
        timed, due = self._begin_timings(timings, self._works(timings))
        scored = [self._begin_score(score) for score in scores]
        unscored = [pair for pair in zip(scores, scored, strict=True) if pair[1].result.status == "planned"]
        if known := len(scores) - len(unscored):
            status(
                f"{counted(known, 'score')} with the same inputs came from the results. --force redoes that."
            )
        if due or unscored:
            self.keep_borrowed()
        if due:
            self._time(due)
        for score, record in unscored:
            score.run(record)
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

    def has_scored(self, score: Score) -> bool:
        return self._stored_score(score) is not None

    def has_timed(self, timings: Sequence[Planned]) -> bool:
        keys = self._timing_keys(timings)
        return all(self._timed_together(work, keys) for work in self._works(timings))

    def _works(self, timings: Sequence[Planned]) -> list[list[Planned]]:
        works: dict[Hashable, list[Planned]] = {}
        for planned in timings:
            case = planned.engine.settled(planned.case)
            works.setdefault(work_of(case.updated(model="") if self.joins_all else case), []).append(planned)
        return list(works.values())

    def _stored_score(self, score: Score) -> Record | None:
        found = (record for key in score.keys for record in self._find(score.case.model, key))
        return next((record for record in found if record.result.status == "ok"), None)

    def _begin_score(self, score: Score) -> Record:
        if (record := self._stored_score(score)) is None:
            record = score.new_record(self.folder)
            record.save_unfinished("it was not scored")
        elif record.result.run != self.folder.run:
            self._borrowed.append((score, record))
            if score.apply_limits(record.result):  # A verdict under another limit is a new result.
                self.keep_borrowed()
        return record

    def _begin_timings(
        self, timings: Sequence[Planned], works: Sequence[list[Planned]]
    ) -> tuple[list[Record], list[list[Trial]]]:
        """The cases of one work took turns, so they are taken over all together or not at all."""
        request, named = self._request, self._request.measures.baseline
        baseline = named and as_known(named, (planned.case.variant for planned in timings))
        keys, records = self._timing_keys(timings), dict[int, Record]()
        for found in filter(None, (self._timed_together(work, keys) for work in works)):
            records |= found
            result = next(iter(found.values())).result
            status(f"These cases took turns on {result.created[:10]}. --force times them again.")
        trials = {
            at: Trial(
                planned,
                planned.engine.subject(planned.case, planned.artifact),
                keys[at],
                self.folder,
                request.workspace,
            )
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
        return next((records for records in runs.values() if len(records) == len(work)), {})

    def _timing_keys(self, timings: Sequence[Planned]) -> dict[int, str]:
        return {id(planned): self._timing_key(planned) for planned in timings}

    def _timing_key(self, planned: Planned) -> str:
        subject = planned.engine.subject(planned.case, planned.artifact)
        request, case = self._request, planned.engine.settled(planned.case)
        settings = (planned.engine.settings, request.workloads[str(case.workload)].settings, request.schedule)
        inputs = [part.model_dump(mode="json") for part in (case, subject, *settings)]
        asked = [request.measures.baseline, planned.pins_threads, list(request.workloads), self.joins_all]
        return hash_json([inputs, asked, environment_hash(case.device)])[:24]

    def _find(self, model: str, key: str) -> list[Record]:
        return [] if self._request.building.force else self._finished.find(model, key)

    def _time(self, works: Sequence[Sequence[Trial]]) -> None:
        request, self.is_timing = self._request, True
        methods = {name: workload.method for name, workload in request.workloads.items()}
        time_trials(works, methods, request.schedule, as_one=self.joins_all)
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
