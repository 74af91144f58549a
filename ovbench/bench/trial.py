"""One planned case on this machine: its result file, its CPUs, and what its engine makes of it."""

import contextlib
from collections.abc import Hashable, Iterator, Sequence

from ovbench.bench.plan import Planned
from ovbench.bench.scripts import write_script
from ovbench.engines.base import Job, Setup, Workspace
from ovbench.errors import ProgramFailed, Skipped, explain
from ovbench.results.schema import Case, Phase, Pinning, Result, Subject
from ovbench.results.speedups import margin
from ovbench.results.store import RunFolder
from ovbench.system.console import warn
from ovbench.system.machine import this_machine, usable_cpus
from ovbench.system.processes import TimeLimit
from ovbench.system.topology import place, usable_topology

_IN_NAMES = {"c": "context", "n": "new_tokens", "b": "batch", "t": "threads", "sockets": "sockets"}


class Trial:
    setup: Setup
    has_ended = False  # Its result is final.

    def __init__(self, planned: Planned, folder: RunFolder, workspace: Workspace) -> None:
        self._planned, self._workspace, self._limit = planned, workspace, TimeLimit(workspace.time_limit)
        case, candidate = planned.case, planned.candidate
        case = planned.engine.settled(case)
        self._chooses_attention = candidate.is_gguf and not case.attention
        subject = Subject(path="", fingerprint="", synthetic=candidate.synthetic)
        if candidate.weights != "source" or not planned.refusal():
            subject = planned.engine.subject(case, candidate)
        self.record = folder.new_record(case, subject, _name_parts(case, planned.engine.runs != "source"))

    @property
    def result(self) -> Result:
        return self.record.result

    @property
    def comparison(self) -> Hashable:
        """The same for an engine's cases that are compared, whatever it has chosen by itself."""
        chosen = {"streams": None} | ({"attention": None} if self._chooses_attention else {})
        return self.result.case.without_variant().model_copy(update=chosen)

    def bandwidth_probe(self) -> tuple[int, tuple[int, ...]] | None:
        """The threads and CPUs whose bandwidth bounds its decoding."""
        case, pinning = self.result.case, self.result.pinning
        is_bound = (case.workload, case.device) == ("generate", "cpu") and case.threads
        return (case.threads or 1, pinning.cpus if pinning else ()) if is_bound else None

    def finish(self) -> None:
        if not self.has_ended:
            self._write_script()
            self.record.end()
            self.has_ended = True

    def prepare(self, seconds: int) -> None:
        """Write its inputs and its script."""
        planned, record = self._planned, self.record
        with self.working():
            if reason := planned.refusal():
                raise Skipped(reason)
            self._pin()
            place = (self._workspace, record.inputs_folder, record.result.pinning)
            self.setup = planned.engine.set_up(Job(record.result.case, planned.candidate, *place, seconds))
            self._script = self.setup.prepare()
            self._write_script()

    def _write_script(self) -> None:
        if self._script:
            write_script(
                self.record,
                self._script,
                {phase: self.result.latency_ms(phase) for phase in self.result.phases},
            )

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Within its time limit. An error ends this case, and no other."""
        record = self.record
        try:
            with self._limit.running():
                try:
                    yield
                    self._planned.candidate.require_unchanged()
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


def widest_margin(compared: Sequence[Trial], phase: Phase) -> float:
    """Of the speed-ups over the first, or for one alone, of its latency."""
    baseline, *others = (trial.result for trial in compared)
    return max(margin(baseline, result, phase) for result in others or [baseline])


def _name_parts(case: Case, is_variant: bool) -> Iterator[str]:
    yield from (case.engine.replace("_", ""), case.variant, str(case.workload))
    yield from {case.kernel} - {"stock"}
    for letter, key in (_IN_NAMES | {"s": "streams", "u": "users", "r": "rate", "kv": "kv_dtype"}).items():
        if value := getattr(case, key):
            yield f"{letter}{value}"
    if not is_variant:
        yield case.device
