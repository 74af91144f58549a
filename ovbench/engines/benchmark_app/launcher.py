"""Runs the real benchmark_app with a script's arguments, and enters its timing loop once for each pass."""

import sys
from typing import Any

from openvino.tools.benchmark.benchmark import Benchmark
from openvino.tools.benchmark.main import main

from ovbench.system.processes import answer_calls

_timing_loop = Benchmark.main_loop


class _Passes:
    def __init__(self, benchmark: Any, requests: Any, inputs: Any, batch_size: Any) -> None:
        self._arguments = (benchmark, requests, inputs, batch_size, 50, False)
        self._request, self._inputs = requests[0], inputs
        # With one group left, its loop no longer runs on to the end of a sequence.
        benchmark.niter, benchmark.duration_seconds, benchmark.latency_groups = 1, 0, [None]

    def run(self, count: int, untimed: set[int]) -> list[float]:
        return [self._next(untimed) for _ in range(count)]

    def _next(self, untimed: set[int]) -> float:
        if self._inputs.current_group_id == 1:  # The prompt of a decode sequence: see `decode_groups`.
            self._request.reset_state()
        while self._inputs.current_group_id in untimed:
            _timing_loop(*self._arguments)
        return _timing_loop(*self._arguments)[1]


def _serve(benchmark: Any, requests: Any, inputs: Any, batch_size: Any, *_: Any) -> None:
    sys.stdout.flush()
    answer_calls(lambda: _Passes(benchmark, requests, inputs, batch_size))
    sys.exit()


if __name__ == "__main__":
    Benchmark.main_loop = _serve
    main()
