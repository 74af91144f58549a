"""A script's own command as a session, with nothing around benchmark_app. Its one slice is the whole run."""

from pathlib import Path
from typing import Any

from ovbench.engines.sessions import Call, Timed
from ovbench.results.benchmark_app_log import failure_cause, parse_log, parse_preparation
from ovbench.system.energy import Trace, cpu_meter
from ovbench.system.errors import ProgramFailed
from ovbench.system.processes import cause_of_exit, describe_exit, run_command

_END_OF_TIMING = b"[Step 11/11]"


class WholeRun:
    worker = None

    def __init__(self, command: list[str], folder: Path, idle_mb: float) -> None:
        self._command, self._folder, self._idle_mb = command, folder, idle_mb
        self._report: dict[str, Any] = {}

    def ready(self) -> int:
        return 1

    def run(self, call: Call, count: int) -> Timed:
        trace = Trace(meter, _END_OF_TIMING) if (meter := cpu_meter()) else None
        finished = run_command(self._command, self._folder, trace.sample if trace else None)
        log = parse_log(finished.output) if finished.exit_code == 0 else None
        if log is None:
            outcome = describe_exit(finished.exit_code) if finished.exit_code else "printed no timings"
            said = failure_cause(finished.output)
            reason = f"benchmark_app {outcome}" + (f": {said}" if said else ".")
            raise ProgramFailed(reason, finished.output, cause_of_exit(finished.exit_code))
        peak = finished.peak_rss_mb and round(finished.peak_rss_mb - self._idle_mb, 1)
        self._report = parse_preparation(finished.output) | {"log": finished.output, "peak_rss_mb": peak}
        joules = trace.joules_of_last(log.duration_ms / 1000) if trace else None
        side_by_side_ms = log.duration_ms / log.count if log.requests > 1 else None
        return Timed([log.median_ms], joules or 0, 0, side_by_side_ms, whole_run_passes=log.count)

    def report(self) -> dict[str, Any]:
        return self._report
