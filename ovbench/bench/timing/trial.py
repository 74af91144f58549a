"""One planned case on this machine: its result file, its CPUs, and what its engine makes of it."""

import contextlib
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ovbench.artifacts.artifact import Checkpoint
from ovbench.bench.planned import Planned
from ovbench.bench.timing.schedule import Schedule
from ovbench.bench.timing.scripts import write_script
from ovbench.engines.base import Job, Setup, Workspace
from ovbench.results.schema import LLAMA_CPP, Case, Kind, Pinning, Result, Subject
from ovbench.results.speedups import margin
from ovbench.results.store import RunFolder
from ovbench.system.console import warn
from ovbench.system.errors import ProgramFailed, Skipped, explain
from ovbench.system.machine import this_machine, usable_cpus
from ovbench.system.processes import TimeLimit
from ovbench.system.topology import place, usable_topology

_IN_NAMES = {
    "c": "context", "n": "new_tokens", "b": "batch", "t": "threads", "sockets": "sockets", "s": "streams",
    "u": "users", "r": "rate", "kv": "kv_dtype",
}  # fmt: skip


class Trial:
    setup: Setup[Any]
    has_ended = False  # Its result is final.

    def __init__(
        self, planned: Planned, subject: Subject, key: str, folder: RunFolder, workspace: Workspace
    ) -> None:
        self._planned, self._workspace, self._limit = planned, workspace, TimeLimit(workspace.time_limit)
        case = planned.engine.settled(planned.case)
        self.record = folder.new_record(
            case, subject, _name_parts(case, planned.engine.runs is Checkpoint), key
        )
        self.record.save_unfinished("it was not timed")

    @property
    def result(self) -> Result:
        return self.record.result

    @property
    def comparison(self) -> Hashable:
        """The same for an engine's cases that are compared, whatever it has chosen by itself."""
        chooses_attention = self.result.case.engine == LLAMA_CPP and not self._planned.case.runtime.attention
        case = self.result.case.without_variant().updated(streams=None)
        return case.updated(attention=None) if chooses_attention else case

    def bandwidth_probe(self) -> tuple[int, tuple[int, ...]] | None:
        """The threads and CPUs whose bandwidth bounds its decoding."""
        case, pinning = self.result.case, self.result.pinning
        is_bound = (case.kind, case.device) == (Kind.GENERATION, "cpu") and case.threads and case.context
        return (case.threads or 1, pinning.cpus if pinning else ()) if is_bound else None

    def finish(self) -> None:
        if not self.has_ended:
            self._write_usual_script()
            self.record.end()
            self.has_ended = True

    def prepare(self, schedule: Schedule) -> None:
        """Write its inputs and its script."""
        planned, record = self._planned, self.record
        with self.working():
            if reason := planned.refusal():
                raise Skipped(reason)
            self._pin()
            place = (self._workspace, record.inputs_folder, record.result.pinning)
            timing = (schedule.seconds, schedule.schedule == "rounds", planned.demand)
            self.setup = planned.engine.set_up(Job(record.result.case, planned.artifact, *place, *timing))
            self.setup.prepare()
            self._write_usual_script()

    def write_script(self, stored: Mapping[str, Any], part: str = "") -> Path | None:
        script = self.setup.script()
        return write_script(self.record, script, stored, part) if script else None

    def _write_usual_script(self) -> None:
        """A load gets one each time that it was served."""
        if self.result.case.kind is not Kind.LOAD:
            self.write_script({phase: self.result.latency_ms(phase) for phase in self.result.phases})

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Within its time limit. An error ends this case, and no other."""
        record = self.record
        try:
            with self._limit.running():
                try:
                    yield
                    self._planned.artifact.require_unchanged()
                finally:
                    if hasattr(self, "setup"):
                        record.take(self.setup.findings)
        except Skipped as reason:
            record.end(reason)
            self.has_ended = True
        except Exception as error:
            record.result.failure_log = error.log if isinstance(error, ProgramFailed) else None
            record.end(explain(error))
            warn(
                f"{record.result.case.variant}, {record.result.case.workload} failed: {record.result.reason}"
            )
            self.has_ended = True

    def _pin(self) -> None:
        record, case, cpus = self.record, self._planned.case, usable_topology()
        threads = case.threads if self._planned.pins_threads else None
        # More threads than CPUs cannot be pinned. They run, and get a warning.
        if not case.sockets and not (threads and threads <= len(cpus)):
            return
        placement = place(cpus, case.sockets, threads, usable_cpus())
        record.result.pinning = Pinning(**vars(placement), command=placement.command())
        record.correct(threads=len(placement.cpus))
        if record.result.pinning.command[0] != "numactl" and this_machine().numa_nodes > 1:
            record.note("Its CPUs were pinned, but not its memory. Install numactl for that.")


Group = list[Trial]  # Cases that are compared with each other, the baseline first.


def alive(groups: Iterable[Sequence[Trial]]) -> list[Group]:
    going_on = ([trial for trial in group if not trial.has_ended] for group in groups)
    return [group for group in going_on if group]


def widest_margin(compared: Sequence[Trial], phase: str) -> float:
    """Of the speed-ups over the first, or for one alone, of its latency."""
    baseline, *others = (trial.result for trial in compared)
    return max(margin(baseline, result, phase) for result in others or [baseline])


def _name_parts(case: Case, is_source: bool) -> Iterator[str]:
    yield from (case.engine.replace("_", ""), case.variant, str(case.workload))
    yield from {case.kernel} - {"stock"}
    yield from [f"draft-{case.runtime.draft}"] * bool(case.runtime.draft)
    for letter, key in _IN_NAMES.items():
        if value := case.flat()[key]:
            yield f"{letter}{value}"
    if is_source:
        yield case.device
