"""The two workloads, for any engine that ovbench drives token by token. One definition serves them all."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ovbench.bench.energy import Meter
from ovbench.child import explain
from ovbench.errors import Skipped
from ovbench.results.schema import Phase, Samples

WARM_STEPS = 3  # A CUDA graph is recorded on the second call, and replayed from the third.
_LEAST_STEPS = 5

Work = Callable[[], object]


class Generator(Protocol):
    """Greedy, with no early stop and no prefix cache."""

    def reset(self) -> None: ...

    def prefill(self, prompt: np.ndarray) -> None:
        """From the prompt to the first new token."""

    def decode(self) -> None:
        """The next token."""


def wall_clock(work: Work) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


@dataclass
class Stopwatch:
    meter: Meter | None
    clock: Callable[[Work], float] = wall_clock
    latencies: list[float] = field(default_factory=list)
    joules: float = 0.0

    def time(self, work: Work, repeats: int = 1) -> None:
        before = self.meter.joules() if self.meter else 0.0
        self.latencies += [self.clock(work) for _ in range(repeats)]
        self.joules += self.meter.joules() - before if self.meter else 0.0

    def samples(self, tokens_a_pass: int, typical: Callable[[list[float]], float]) -> Samples:
        passes = len(self.latencies)
        metered = self.meter and self.joules and sum(self.latencies) / 1000 >= self.meter.least_seconds
        return Samples(
            latencies_ms=self.latencies,
            passes=passes,
            tokens_per_s=1000 * tokens_a_pass / typical(self.latencies),
            joules_per_token=self.joules / (passes * tokens_a_pass) if metered else None,
        )


def random_prompt(vocabulary: int, batch: int, context: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocabulary, size=(batch, context))


def time_step(step: Work, rewind: Work, batch: int, seconds: float, watch: Stopwatch) -> dict[Phase, Samples]:
    for _ in range(WARM_STEPS):
        step()
        rewind()
    deadline = time.monotonic() + seconds
    while len(watch.latencies) < _LEAST_STEPS or time.monotonic() < deadline:
        watch.time(step)
        rewind()
    return {"step": watch.samples(batch, statistics.median)}


def time_generate(
    generator: Generator, prompt: np.ndarray, new_tokens: int, seconds: float, watch: Callable[[], Stopwatch]
) -> dict[Phase, Samples]:
    for warmed in range(WARM_STEPS):
        if warmed % (new_tokens - 1) == 0:
            generator.reset()
            generator.prefill(prompt)
        generator.decode()
    prefills, steps, deadline = watch(), watch(), time.monotonic() + seconds
    while not steps.latencies or time.monotonic() < deadline:
        generator.reset()
        prefills.time(lambda: generator.prefill(prompt))
        steps.time(generator.decode, new_tokens - 1)
    return {
        "prefill": prefills.samples(prompt.size, statistics.median),
        "decode": steps.samples(len(prompt), statistics.fmean),
    }


def workload_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--workload", choices=("step", "generate"), required=True)
    for count in ("--batch", "--context", "--seconds"):
        parser.add_argument(count, type=int, required=True)
    parser.add_argument("--new-tokens", type=int, default=1)
    return parser


def print_report(measure: Callable[[], dict[str, Any]]) -> None:
    """One line of JSON, also for an error."""
    try:
        report = measure()
    except Exception as error:
        print(json.dumps({"error": str(explain(error)), "skipped": isinstance(error, Skipped)}))
        sys.exit(1)
    print(json.dumps(report, default=lambda samples: samples.model_dump()))
