"""The two workloads, on any engine's session. One definition serves them all."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from ovbench.results.schema import Case, Samples
from ovbench.system.workers import Worker

WARM_STEPS = 3  # A CUDA graph is recorded on the second call, and replayed from the third.
LEAST_STEPS = 5


@dataclass
class Timed:
    """Passes, one after the other."""

    latencies_ms: list[float] = field(default_factory=list)
    joules: float = 0.0
    least_metered_seconds: float = math.inf
    side_by_side_ms: float | None = None  # What a pass costs where several requests run at once.

    def add(self, more: "Timed") -> None:
        self.latencies_ms += more.latencies_ms
        self.joules += more.joules
        self.least_metered_seconds = more.least_metered_seconds

    def samples(self, tokens_a_pass: int, typical: Callable[[list[float]], float]) -> Samples:
        passes = len(self.latencies_ms)
        metered = self.joules and sum(self.latencies_ms) / 1000 >= self.least_metered_seconds
        return Samples(
            latencies_ms=self.latencies_ms,
            passes=passes,
            tokens_per_s=1000 * tokens_a_pass / typical(self.latencies_ms),
            joules_per_token=self.joules / (passes * tokens_a_pass) if metered else None,
        )


class Session(Protocol):
    """A loaded model, which is idle between calls."""

    @property
    def worker(self) -> Worker | None:
        """Its process, unless it runs in this one."""

    def ready(self) -> int:
        """Waits until it is loaded and warm. Returns the timed tokens of a generation, or else 1."""

    def prefill(self, count: int = 1) -> Timed:
        """The prompt on an empty cache, up to the first new token."""

    def next_token(self, count: int = 1) -> Timed:
        """For `step`, the same pass again. For `generate`, the next token, and after the last the first."""

    def report(self) -> dict[str, Any]:
        """Keys of a Round, and what else its engine wants to know."""


def random_prompt(vocabulary: int, batch: int, context: int) -> np.ndarray:
    return np.random.default_rng(0).integers(vocabulary, size=(batch, context))


def time_workload(session: Session, case: Case, seconds: float) -> dict[str, Any]:
    """One round: the session's report, with its phases."""
    assert case.batch and case.context
    session.ready()
    prefills, steps, deadline = Timed(), Timed(), time.monotonic() + seconds
    if case.workload == "step":
        steps.add(session.next_token(LEAST_STEPS))
        while (left := deadline - time.monotonic()) > 0:
            steps.add(session.next_token(math.ceil(500 * left / statistics.fmean(steps.latencies_ms))))
        return {"phases": {"step": steps.samples(case.batch, statistics.median)}} | session.report()
    assert case.new_tokens
    while not steps.latencies_ms or time.monotonic() < deadline:
        prefills.add(session.prefill())
        steps.add(session.next_token(case.new_tokens - 1))
    phases = {
        "prefill": prefills.samples(case.batch * case.context, statistics.median),
        "decode": steps.samples(case.batch, statistics.fmean),
    }
    return {"phases": phases} | session.report()
