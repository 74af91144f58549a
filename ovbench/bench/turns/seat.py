"""One loaded case, and its samples of one phase in one round."""

import statistics
import time
from contextlib import ExitStack
from typing import Any

from ovbench.bench.trial import Trial
from ovbench.engines.workloads import Timed
from ovbench.errors import OvbenchError
from ovbench.results.schema import PEAKS, Phase, Round
from ovbench.system.processes import checking

_LEAST_PATIENCE_SECONDS = 60
_PATIENCE = 30  # Times what its last turn took.


class Seat:
    """Its methods are called within `trial.working()`."""

    length = 1  # The timed passes of a generation.
    timed_seconds = 0.0
    pass_ms = 0.0  # In its last turn.

    def __init__(self, trial: Trial, phase: Phase) -> None:
        self.trial, self._phase, self._closing = trial, phase, ExitStack()
        self._report: dict[str, Any] = {}
        self._timed, self._metered_passes = Timed(), 0
        self._cycles: list[int] = []
        self._turns_ms: list[float] = []
        self._index = len(trial.result.samples(phase))
        # That round may be there already, with the other phase.
        self._earlier = next(iter(trial.result.rounds[self._index :]), None)

    def start(self) -> None:
        self._started = time.monotonic()
        self._session = self._closing.enter_context(self.trial.setup.open(self._phase))

    def wait_until_loaded(self, *, alone: bool) -> int:
        """Returns the memory that it holds. Loading beside another says nothing of how long that takes."""
        generation = self._session.ready()
        self.length = generation if self._phase == "decode" else 1
        self._patience = max(_LEAST_PATIENCE_SECONDS, 3 * (time.monotonic() - self._started))
        if self._index == 0 and self._phase != "prefill":
            self.trial.setup.learn_from(self._session)
        self._ignored = () if alone else ("load_ms", "compile_ms")
        self.take_report()
        worker = self._session.worker
        return worker.own_memory() if worker else 0

    def pause(self) -> None:
        if self._session.worker:
            self._session.worker.pause()

    def turn(self, warming: int, count: int) -> None:
        patience = max(self._patience, _PATIENCE * (warming + count) * self.pass_ms / 1000)

        def require_progress(waited: float) -> None:
            if self.pass_ms and waited > patience:
                raise OvbenchError(
                    f"It hung: a turn took over {waited:.0f} s, where a pass took {self.pass_ms:.3g} ms."
                )

        run = self._session.prefill if self._phase == "prefill" else self._session.next_token
        with checking(require_progress):
            timed = run(warming + count)
        self._last = (timed, timed.latencies_ms[warming:])
        self.pass_ms = timed.side_by_side_ms or statistics.median(self._last[1])

    def count_turn(self, cycle: int) -> None:
        """The last one, once its cycle is whole."""
        timed, latencies = self._last
        self._metered_passes += len(timed.latencies_ms)
        self.timed_seconds += self.pass_ms * len(latencies) / 1000
        self._timed.add(Timed(latencies, timed.joules, timed.least_metered_seconds))
        self._turns_ms.append(self.pass_ms)
        self._cycles.append(cycle)

    def take_report(self) -> None:
        report = self._session.report()
        if self._phase != "prefill":  # The row describes the graph that decodes.
            self.trial.setup.take_report(report)
        self._report = {key: value for key, value in report.items() if key not in self._ignored}

    def take_last_report(self) -> None:
        self.take_report()
        if self._session.worker:
            self._report["peak_rss_mb"] = self._session.worker.peak_rss_mb()

    def close(self) -> None:
        self._closing.close()

    def write(self, spent_s: float | None = None, **keys: Any) -> None:
        """Its samples so far, into the round of its result that they belong to."""
        if not self._cycles:
            return
        rounds = self.trial.result.rounds
        tokens = self.trial.setup.tokens_a_pass(self._phase)
        typical = statistics.fmean if self._phase == "decode" else statistics.median
        samples = self._timed.samples(tokens, typical)
        if self._last[0].side_by_side_ms is not None:
            samples.tokens_per_s = 1000 * tokens / statistics.median(self._turns_ms)
        if samples.joules_per_token:
            samples.joules_per_token *= samples.passes / self._metered_passes
        samples.cycles, samples.turns_ms = list(self._cycles), self._turns_ms[: len(self._cycles)]
        samples.spent_s = spent_s
        new = Round.model_validate(
            keys
            | {key: value for key, value in self._report.items() if value}
            | {"phases": {self._phase: samples}}
        )
        rounds[self._index : self._index + 1] = [_joined(self._earlier, new) if self._earlier else new]


def _joined(*both: Round) -> Round:
    decoding, prefill = sorted(both, key=lambda measured: "prefill" in measured.phases)
    peaks = {key: max(getattr(decoding, key) or 0, getattr(prefill, key) or 0) or None for key in PEAKS}
    seen = filter(None, (decoding.conditions, prefill.conditions))
    worse = max(seen, key=lambda conditions: conditions.other_load + conditions.steal, default=None)
    joint = {
        "phases": prefill.phases | decoding.phases,
        "log": f"{prefill.log}\n{decoding.log}",
        "conditions": worse,
    }
    return decoding.model_copy(update=peaks | joint)
