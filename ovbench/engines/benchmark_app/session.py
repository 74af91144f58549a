"""benchmark_app, kept loaded by `launcher.py`, running one pass at a time."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.engines.workloads import Timed
from ovbench.results.benchmark_app_log import parse_preparation
from ovbench.results.schema import Phase
from ovbench.system.processes import started_worker

LAUNCHER = "ovbench.engines.benchmark_app.launcher"


@dataclass
class PausedBenchmarkApp:
    """Prefill and decoding are two graphs in two processes. Only the one last asked for is loaded."""

    commands: Mapping[Phase, list[str]]
    untimed: set[int]  # The groups of decoding that only fill the cache.
    folder: Path
    running: ExitStack
    phase: Phase | None = None

    def prefill(self) -> Timed:
        return self._run("prefill", 1)

    def next_token(self, count: int = 1) -> Timed:
        return self._run("step" if "step" in self.commands else "decode", count)

    def report(self) -> dict[str, Any]:
        log = self._worker.log()
        return parse_preparation(log) | {"log": log, "peak_rss_mb": self._worker.peak_rss_mb()}

    def _run(self, phase: Phase, count: int) -> Timed:
        if phase != self.phase:
            self.running.close()
            starting = started_worker("benchmark_app", self.commands[phase], self.folder)
            self._worker, self.phase = self.running.enter_context(starting), phase
        return Timed(self._worker.call("run", count, self.untimed if phase == "decode" else set()))
