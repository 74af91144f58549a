"""One loaded case, and the slices that it has run in one round."""

import contextlib
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ovbench.bench.timing.trial import Trial
from ovbench.engines.sessions import Call, Timed
from ovbench.results.schema import Round
from ovbench.system.errors import OvbenchError
from ovbench.system.processes import checking

_LEAST_PATIENCE_SECONDS = 60
_PATIENCE = 30  # Times what its last turn took.


class Slice(NamedTuple):
    phase: str
    call: Call
    count: int  # type: ignore[assignment]
    untimed: int = 0  # Passes before those.


class Turn(NamedTuple):
    cycle: int
    asked: Slice
    timed: Timed

    @property
    def latencies_ms(self) -> list[float]:
        return self.timed.latencies_ms[self.asked.untimed :]

    @property
    def pass_ms(self) -> float:
        typical = statistics.fmean if self.timed.model_passes else statistics.median
        return self.timed.side_by_side_ms or typical(self.latencies_ms or [0])


class Loaded:
    length = 1  # The timed passes of a generation.

    def __init__(self, trial: Trial) -> None:
        self.trial, self.started, self.turns = trial, time.monotonic(), list[Turn]()
        self.report: dict[str, Any] = {}
        self._closing, self._index = contextlib.ExitStack(), len(trial.result.rounds)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """A failure ends this case, and the others go on."""
        with self.trial.working():
            yield
        if self.trial.has_ended:
            self.close()

    def start(self) -> None:
        self._session = self._closing.enter_context(self.trial.setup.open())

    def wait_until_ready(self, *, alone: bool) -> int:
        """Returns the memory that it holds. Loading beside another says nothing of how long that takes."""
        self.length = self._session.ready()
        self._patience = max(_LEAST_PATIENCE_SECONDS, 3 * (time.monotonic() - self.started))
        if self._index == 0:
            self.trial.setup.learn_from(self._session)
        self._ignored = () if alone else ("load_ms", "compile_ms")
        self._take_report()
        return self._session.worker.own_memory() if self._session.worker else 0

    def pause(self) -> None:
        if self._session.worker:
            self._session.worker.pause()

    def run(self, cycle: int, asked: Slice) -> Turn:
        passes = asked.untimed + asked.count
        pass_ms = next((turn.pass_ms for turn in self.turns[-1:] if turn.asked.call is asked.call), 0)

        def require_progress(waited: float) -> None:
            if pass_ms and waited > max(self._patience, _PATIENCE * passes * pass_ms / 1000):
                raise OvbenchError(
                    f"It hung: a turn took over {waited:.0f} s, where a pass took {pass_ms:.3g} ms."
                )

        with checking(require_progress):
            return Turn(cycle, asked, self._session.run(asked.call, passes))

    def take_last_report(self) -> None:
        self._take_report()
        if self._session.worker:
            reads_all = self.trial.setup.job.artifact.each_pass_reads_all
            self.report["peak_rss_mb"] = self._session.worker.peak_rss_mb(reads_all=reads_all)

    def close(self) -> None:
        self._closing.close()

    def write(self, keys: dict[str, Any]) -> None:
        """Its round, as it is so far."""
        reported = {key: value for key, value in self.report.items() if value}
        self.trial.result.rounds[self._index :] = [Round.model_validate(keys | reported)]

    def _take_report(self) -> None:
        report = self._session.report()
        self.trial.setup.take_report(report)
        self.report = {key: value for key, value in report.items() if key not in self._ignored}


def running(company: Iterable[Loaded]) -> list[Loaded]:
    return [loaded for loaded in company if not loaded.trial.has_ended]
