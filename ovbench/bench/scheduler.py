"""Times cases in rounds, so that a drifting machine slows all variants alike.

One case runs at a time, in processes of its own, so memory never holds two variants.
"""

import functools
import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sequence

from ovbench.bench.conditions import Watch
from ovbench.bench.settings import Schedule
from ovbench.bench.trial import Trial
from ovbench.results.rows import widest_margin
from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.console import Progress, format_seconds, say

_LEAST_ROUNDS_FOR_PRECISION = 5  # With fewer, an interval is too often narrow by luck.

Group = list[Trial]  # Cases that are compared with each other.


def run_rounds(trials: Sequence[Trial], schedule: Schedule) -> None:
    """Results are saved after every round, but read as `ok` only once no further round is due."""
    for trial in trials:
        trial.record.save_unfinished("it was not timed")
    progress = Progress(f"Preparing {len(trials)} cases and recording their kernels", len(trials))
    groups: dict[object, Group] = {}
    for trial in trials:
        trial.prepare(schedule.seconds)
        if not trial.has_ended:
            groups.setdefault(_comparison(trial), []).append(trial)
        progress.advance()
    if groups:
        timer = _Timer(list(groups.values()), schedule)
        timer.run_planned_rounds()
        if schedule.precision:
            timer.tighten(schedule.precision, schedule.time_budget)


class _Timer:
    def __init__(self, groups: list[Group], schedule: Schedule) -> None:
        self._groups = groups
        self._rounds, self._precision = schedule.rounds, schedule.precision
        self._started = time.monotonic()
        self._durations: dict[Trial, float] = {}

    def run_planned_rounds(self) -> None:
        cases = sum(map(len, self._groups))
        progress = Progress(f"Timing {cases} cases in {self._rounds} rounds", cases * self._rounds)
        for number in range(1, self._rounds + 1):
            for _ in self._round(self._groups):
                owed = {trial: self._rounds - len(trial.record.result.rounds) for trial in self._alive()}
                progress.advance(time_left(owed, self._durations))
            if not self._alive() and number < self._rounds:
                return

    def tighten(self, precision: float, budget: float) -> None:
        while loose := {
            tuple(group): margin for group in self._groups if (margin := _margin(group)) > precision
        }:
            next_round = sum(self._durations[trial] for group in loose for trial in group)
            if time.monotonic() - self._started + next_round > budget:
                break
            say(f"Adding a round of {sum(map(len, loose))} cases, for an interval of {precision:.1%} ...")
            for _ in self._round([group for group in self._groups if tuple(group) in loose]):
                pass
        for trial in itertools.chain(*loose):
            trial.record.note(
                f"The time ran out before --precision {precision * 100:g}%. Raise --time-budget."
            )
            trial.record.save()

    def _alive(self) -> list[Trial]:
        return list(itertools.chain(*self._groups))

    def _round(self, groups: Sequence[Group]) -> Iterator[None]:
        """Cases that are compared run next to each other, in a new order each round."""
        bandwidth = functools.cache(measure_bandwidth)
        for group in groups:
            for trial in random.sample(group, len(group)):
                case, started = trial.record.result.case, time.monotonic()
                is_bound_by_memory = (case.workload, case.device) == ("generate", "cpu")
                limit, watch = bandwidth(case.threads) if is_bound_by_memory else None, Watch()
                with trial.working():
                    measured = trial.setup.run_round()
                if trial.has_ended:
                    group.remove(trial)
                else:
                    measured.conditions, measured.bandwidth = watch.conditions(), measured.bandwidth or limit
                    trial.record.result.rounds.append(measured)
                    trial.record.result.status = "ok"
                    trial.record.save_unfinished(self._missing(trial))
                self._durations[trial] = time.monotonic() - started
                yield
            if self._is_finished(group):
                for trial in group:
                    trial.record.save()

    def _is_finished(self, group: Group) -> bool:
        has_rounds = all(len(trial.record.result.rounds) >= self._rounds for trial in group)
        return has_rounds and not (self._precision and _margin(group) > self._precision)

    def _missing(self, trial: Trial) -> str:
        done = len(trial.record.result.rounds)
        if self._precision and done >= self._rounds:
            return f"{done} rounds are in, and --precision {self._precision * 100:g}% is not reached"
        return (
            f"{done} of {self._rounds} rounds are in" if done < self._rounds else "its last round has no pair"
        )


def time_left(rounds_owed: Mapping[Trial, int], durations: Mapping[Trial, float]) -> str:
    """A case takes what it took before, or what its like took. A workload not yet seen is not guessed."""
    of_like = {_comparison(trial): seconds for trial, seconds in durations.items()}
    known = {trial: durations.get(trial, of_like.get(_comparison(trial))) for trial in rounds_owed}
    total = sum(rounds_owed[trial] * seconds for trial, seconds in known.items() if seconds)
    return f"{'over' if None in known.values() else 'about'} {format_seconds(total)}"


def _comparison(trial: Trial) -> object:
    # A first round fills in the streams, which the runtime chooses.
    return trial.record.result.case.without_variant().model_copy(update={"streams": None})


def _margin(group: Group) -> float:
    if any(len(trial.record.result.rounds) < _LEAST_ROUNDS_FOR_PRECISION for trial in group):
        return float("inf")
    return widest_margin([trial.record for trial in group])
