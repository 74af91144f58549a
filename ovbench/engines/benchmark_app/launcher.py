"""Runs the real benchmark_app with a script's arguments, and enters its timing loop once for each pass."""

import functools
import math
import sys
from typing import Any

import numpy as np
import openvino as ov
from openvino.tools.benchmark.benchmark import Benchmark
from openvino.tools.benchmark.main import main

from ovbench.runtime.ir import cache_input_name
from ovbench.system import memory
from ovbench.system.energy import cpu_meter
from ovbench.system.workers import answer_calls

_timing_loop = Benchmark.main_loop
_FEW_TOKENS = 8
_LEAST_WAVES = 3  # Of requests side by side, as the first and last do not overlap fully.


class _Passes:
    def __init__(self, benchmark: Any, requests: Any, inputs: Any, batch_size: Any) -> None:
        self._loop = functools.partial(_timing_loop, benchmark, requests, inputs, batch_size, 50, False)
        self._benchmark, self._requests, self._inputs, self._meter = benchmark, requests, inputs, cpu_meter()
        # With one group left, its loop no longer runs on to the end of a sequence.
        benchmark.niter, benchmark.duration_seconds, benchmark.latency_groups = 1, 0, [None]

    def warm_up(self, untimed: dict[int, dict[str, tuple[int, ...]] | None], tokens: int | None) -> None:
        """benchmark_app has done that itself, unless it is to decode, or only so many `tokens` are to run."""
        self._untimed = untimed
        self._fill_cache()
        if tokens:
            self._begin_prompt(tokens)

    def run(self, count: int) -> dict[str, Any]:
        timed: dict[str, Any] = {"latencies_ms": [], "joules": 0.0}
        if is_side_by_side := len(self._requests) > 1:
            self._benchmark.niter = max(count, _LEAST_WAVES) * len(self._requests)
        for _ in range(1 if is_side_by_side else count):
            self._fill_cache()
            before = self._joules()
            _, median_ms, *_, seconds, passes = self._loop()
            timed["joules"] += self._joules() - before
            timed["latencies_ms"] += [median_ms] * (passes if is_side_by_side else 1)
            timed["side_by_side_ms"] = 1000 * seconds / passes if is_side_by_side else None
        return timed | {"least_metered_seconds": self._meter.least_seconds if self._meter else math.inf}

    def dump_graph(self, xml: str) -> None:
        ov.serialize(self._requests[0].get_compiled_model().get_runtime_model(), xml)

    def idle_mb(self) -> float:
        request = self._requests[0]
        widths = {tensor.shape[1] for tensor in self._token_inputs().values()}
        is_prompt = len(widths) == 1 and not request.query_state()
        return memory.idle_mb(lambda: self._begin_prompt(_FEW_TOKENS) if is_prompt else self.run(1))

    def _token_inputs(self) -> dict[Any, ov.Tensor]:
        request = self._requests[0]
        return {
            port: request.get_tensor(port) for port in request.model_inputs if len(port.partial_shape) == 2
        }

    def _begin_prompt(self, tokens: int) -> None:
        request, whole = self._requests[0], self._token_inputs()
        request.set_tensors(
            {port: ov.Tensor(tensor.data[:, :tokens].copy()) for port, tensor in whole.items()}
        )
        request.infer()
        request.set_tensors(whole)

    def _fill_cache(self) -> None:
        """A prompt costs as much as a hundred tokens, and their time does not depend on what it left."""
        while (group := self._inputs.current_group_id) in self._untimed:
            if group == 1:  # The prompt of a decode sequence: see `decode_groups`.
                self._requests[0].reset_state()
            if shapes := self._untimed[group]:
                for state in self._requests[0].query_state():
                    state.state = _noise(shapes[cache_input_name(state.name)])
                self._inputs.get_next_input()
            else:
                self._loop()

    def _joules(self) -> float:
        return self._meter.joules() if self._meter else 0.0


@functools.lru_cache(maxsize=2)
def _noise(shape: tuple[int, ...]) -> ov.Tensor:
    return ov.Tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def _serve(benchmark: Any, requests: Any, inputs: Any, batch_size: Any, *_: Any) -> None:
    sys.stdout.flush()
    answer_calls(lambda: _Passes(benchmark, requests, inputs, batch_size))
    sys.exit()


if __name__ == "__main__":
    Benchmark.main_loop = _serve
    main()
