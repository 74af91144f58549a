"""A session is a loaded model. It is asked for a slice of work, and is idle in between."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any, Protocol

from ovbench.results.schema import Samples
from ovbench.system.workers import Worker, started_worker


class Call(Enum):
    PROMPT = auto()  # On an empty cache, up to the first new token.
    TOKEN = auto()  # The next of a generation, and after its last the first. For a step, the same pass again.
    REQUEST = auto()  # Of a load: go on until one more was due.
    DRAIN = auto()  # Go on for a moment, and count no new request.


@dataclass
class Timed:
    """A slice of work."""

    latencies_ms: list[float] = field(default_factory=list)  # Of its passes, one after the other.
    joules: float = 0.0
    least_metered_seconds: float = math.inf
    side_by_side_ms: float | None = None  # What a pass costs where several run at once.
    model_passes: float = 0  # On real prompts, where the latencies are of tokens, and only their mean tells.
    whole_run_passes: int = 0  # Of a program that ran from start to end, and printed only their median.
    requests: int = 0  # This and the rest are of a load.
    answered: int = 0  # So far, of all that count.
    seconds: float = 0.0
    is_settled: bool = True  # Enough requests have ended for a throughput, or after a drain all of them.
    keeps_slo: bool | None = None  # Once that is certain.

    def add(self, more: "Timed") -> None:
        self.latencies_ms += more.latencies_ms
        self.joules += more.joules
        self.model_passes += more.model_passes
        self.least_metered_seconds = more.least_metered_seconds
        self.whole_run_passes += more.whole_run_passes

    def last(self, count: int) -> "Timed":
        """Those passes, with their part of the energy."""
        share = count / len(self.latencies_ms)
        return replace(
            self,
            latencies_ms=self.latencies_ms[-count:],
            joules=share * self.joules,
            model_passes=share * self.model_passes,
        )

    def samples(self, tokens_a_pass: int, typical: Callable[[list[float]], float]) -> Samples:
        passes = self.whole_run_passes or len(self.latencies_ms)
        metered = self.joules and sum(self.latencies_ms) / 1000 >= self.least_metered_seconds
        return Samples(
            latencies_ms=self.latencies_ms,
            passes=passes,
            tokens_per_s=1000 * tokens_a_pass / typical(self.latencies_ms),
            joules_per_token=self.joules / (passes * tokens_a_pass) if metered else None,
            tokens_per_pass=passes / self.model_passes if self.model_passes else None,
        )


class Session(Protocol):
    @property
    def worker(self) -> Worker | None:
        """Its process, if that stays loaded."""

    def ready(self) -> int:
        """Waits until it is loaded and warm. Returns the timed tokens of a generation, or else 1."""

    def run(self, call: Call, count: int) -> Timed: ...

    def report(self) -> dict[str, Any]:
        """Keys of a Round, and what else its engine wants to know."""


@dataclass(frozen=True)
class Remote:
    """A session in a worker process."""

    worker: Worker
    read_log: Callable[[str], dict[str, Any]]  # To further keys of its report.

    def ready(self) -> int:
        length = self.worker.call("ready")
        self.worker.watch_reads()
        return length

    def run(self, call: Call, count: int) -> Timed:
        return self.worker.call("run", call, count)

    def report(self) -> dict[str, Any]:
        report, log = self.worker.call("report"), self.worker.log()
        return report | self.read_log(log) | {"log": log}


@contextlib.contextmanager
def remote_session(name: str, command: list[str], folder: Path) -> Iterator[Remote]:
    with started_worker(name, command, folder) as worker:
        yield Remote(worker, lambda _: {})
