"""One phase in benchmark_app, which `launcher.py` keeps loaded."""

from dataclasses import dataclass
from typing import Any

from ovbench.engines.workloads import Timed
from ovbench.results.benchmark_app_log import parse_preparation
from ovbench.runtime.inputs import Shape
from ovbench.system.workers import Worker

LAUNCHER = "ovbench.engines.benchmark_app.launcher"


@dataclass(frozen=True)
class PausedBenchmarkApp:
    worker: Worker
    length: int
    # By their index, the groups of decoding that are not timed. A cache of these shapes may stand for one.
    untimed: dict[int, dict[str, Shape] | None]
    warming_tokens: int | None  # Of a prompt that is too expensive to warm up with.

    def ready(self) -> int:
        self.worker.call("warm_up", self.untimed, self.warming_tokens)
        self.worker.watch_reads()
        return self.length

    def prefill(self, count: int = 1) -> Timed:
        return Timed(**self.worker.call("run", count))

    next_token = prefill  # Its command has decided which of the two it runs.

    def report(self) -> dict[str, Any]:
        log = self.worker.log()
        return parse_preparation(log) | {"log": log}
