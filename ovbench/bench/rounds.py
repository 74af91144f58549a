"""Times one case at a time, in processes of its own, so that memory never holds two variants."""

import functools
import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sequence

from ovbench.bench.budget import Budget
from ovbench.bench.conditions import Watch
from ovbench.bench.settings import USUAL_ROUNDS, Schedule
from ovbench.bench.trial import Group, Trial, widest_margin
from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.console import Progress, counted, format_seconds, say

_LEAST_ROUNDS_FOR_PRECISION = 5  # With fewer, an interval is too often narrow by luck.


def time_in_rounds(groups: Sequence[Group], schedule: Schedule, budget: Budget) -> None:
    trials = list(itertools.chain(*groups))
    progress = Progress(f"Recording the kernels of {counted(len(trials), 'case')}", len(trials))
    for trial in trials:
        with trial.working():
            trial.setup.probe()
        progress.advance()
    timer = _Timer(groups, schedule, budget)
    timer.run_planned_rounds()
    timer.tighten()


class _Timer:
    def __init__(self, groups: Sequence[Group], schedule: Schedule, budget: Budget) -> None:
        self._groups, self._schedule, self._rounds = groups, schedule, schedule.rounds or USUAL_ROUNDS
        # Cases that could not take turns keep to the budget of those that could.
        self._owed = 1 if schedule.schedule == "turns" and not schedule.rounds else self._rounds
        self._budget = budget
        self._durations: dict[Trial, float] = {}

    def run_planned_rounds(self) -> None:
        cases = len(self._going_on())
        progress = Progress(
            f"Timing {counted(cases, 'case')} in {counted(self._rounds, 'round')}", cases * self._rounds
        )
        for done in range(self._rounds):
            if done >= self._owed and not self._has_time():
                return
            for _ in self._round():
                owed = {trial: self._rounds - len(trial.result.rounds) for trial in self._going_on()}
                progress.advance(time_left(owed, self._durations))

    def tighten(self) -> None:
        while (loose := self._going_on()) and self._has_time():
            say(f"Adding a round of {counted(len(loose), 'case')}, for {self._schedule.precision_flag} ...")
            for _ in self._round():
                pass
        for trial in loose:
            trial.record.note(self._schedule.ran_out(f"round {len(trial.result.rounds) + 1}"))
            trial.finish()

    def _has_time(self) -> bool:
        return self._budget.allows(sum(self._durations[trial] for trial in self._going_on()))

    def _going_on(self) -> list[Trial]:
        return [trial for trial in itertools.chain(*self._groups) if not trial.has_ended]

    def _round(self) -> Iterator[None]:
        """Cases that are compared run next to each other, in a new order each round."""
        bandwidth = functools.cache(measure_bandwidth)
        for group in self._groups:
            alive, began = [trial for trial in group if not trial.has_ended], time.monotonic()
            for trial in random.sample(alive, len(alive)):
                started, probe = time.monotonic(), trial.bandwidth_probe()
                limit, watch = bandwidth(*probe) if probe else None, Watch()
                with trial.working():
                    measured = trial.setup.run_round()
                if not trial.has_ended:
                    measured.conditions, measured.bandwidth = watch.conditions(), measured.bandwidth or limit
                    trial.result.rounds.append(measured)
                    trial.record.save_unfinished(
                        self._schedule.missing(len(trial.result.rounds), self._rounds)
                    )
                self._durations[trial] = time.monotonic() - started
                yield
            self._close_round([trial for trial in alive if not trial.has_ended], time.monotonic() - began)

    def _close_round(self, group: Group, seconds: float) -> None:
        for trial in group:
            for samples in trial.result.rounds[-1].phases.values():
                samples.spent_s = seconds
        done, precision = len(group[0].result.rounds) if group else 0, self._schedule.precision
        if done < self._rounds or (precision and done < _LEAST_ROUNDS_FOR_PRECISION):
            return
        if not precision or all(widest_margin(group, phase) <= precision for phase in group[0].result.phases):
            for trial in group:
                trial.finish()


def time_left(rounds_owed: Mapping[Trial, int], durations: Mapping[Trial, float]) -> str:
    """A case takes what it took before, or what its like took. A workload not yet seen is not guessed."""
    of_like = {trial.comparison: seconds for trial, seconds in durations.items()}
    known = {trial: durations.get(trial, of_like.get(trial.comparison)) for trial in rounds_owed}
    total = sum(rounds_owed[trial] * seconds for trial, seconds in known.items() if seconds)
    return f"{'over' if None in known.values() else 'about'} {format_seconds(total)}"
