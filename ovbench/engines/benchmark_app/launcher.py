"""Runs the real benchmark_app with a script's arguments, and enters its timing loop once for each pass."""

import functools
import math
import sys
from typing import Any

import openvino as ov
from openvino.tools.benchmark.benchmark import Benchmark
from openvino.tools.benchmark.main import main

from ovbench.engines.sessions import Call, Timed
from ovbench.system import memory
from ovbench.system.energy import cpu_meter
from ovbench.system.workers import answer_calls

_timing_loop = Benchmark.main_loop
_LEAST_WAVES = 3  # Of requests side by side, as the first and last do not overlap fully.


class _Passes:
    def __init__(self, benchmark: Any, requests: Any, inputs: Any, batch_size: Any) -> None:
        self._loop = functools.partial(_timing_loop, benchmark, requests, inputs, batch_size, 50, False)
        self._benchmark, self._requests, self._meter = benchmark, requests, cpu_meter()
        benchmark.niter, benchmark.duration_seconds = 1, 0

    def ready(self) -> int:
        return 1

    def run(self, _: Call, count: int) -> Timed:
        timed = Timed(least_metered_seconds=self._meter.least_seconds if self._meter else math.inf)
        if is_side_by_side := len(self._requests) > 1:
            self._benchmark.niter = max(count, _LEAST_WAVES) * len(self._requests)
        for _turn in range(1 if is_side_by_side else count):
            before = self._joules()
            _fps, median_ms, *_others, seconds, passes = self._loop()
            timed.joules += self._joules() - before
            timed.latencies_ms += [median_ms] * (passes if is_side_by_side else 1)
            timed.side_by_side_ms = 1000 * seconds / passes if is_side_by_side else None
        return timed

    def report(self) -> dict[str, Any]:
        return {}

    def dump_graph(self, xml: str) -> None:
        ov.serialize(self._requests[0].get_compiled_model().get_runtime_model(), xml)

    def idle_mb(self, reads_all: bool) -> float:
        return memory.idle_mb(self._loop, reads_all)

    def _joules(self) -> float:
        return self._meter.joules() if self._meter else 0.0


def _serve(benchmark: Any, requests: Any, inputs: Any, batch_size: Any, *_: Any) -> None:
    sys.stdout.flush()
    answer_calls(lambda: _Passes(benchmark, requests, inputs, batch_size))
    sys.exit()


if __name__ == "__main__":
    Benchmark.main_loop = _serve
    main()
