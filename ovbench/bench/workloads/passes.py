"""The method of workloads that time passes: which phases get another round, and when to stop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ovbench.bench.timing.forecast import loading_seconds, pass_seconds
from ovbench.bench.timing.loaded import Loaded, Slice
from ovbench.bench.timing.method import Method, Timing
from ovbench.bench.timing.schedule import USUAL_ROUNDS
from ovbench.bench.timing.trial import Group, widest_margin
from ovbench.bench.workloads.turns import Phase, samples_of, take_turns
from ovbench.engines.sessions import Call
from ovbench.results.speedups import NOT_RESOLVED, is_close_call, paired_ratio, verdict
from ovbench.results.statistics import Ratio
from ovbench.system.console import status, with_time_left

_SHARP = 0.04
_TELLING_SPAN = 4  # Of an interval so far. The first few cycles give one that says nothing.
_DOUBT_SHARE = 1 / 8  # Of its time. Close calls get more rounds until so much of it is spent.
_MOST_ROUNDS = 8
_LEAST_ALONE_FOR_PRECISION = 5  # With fewer rounds, an interval is too often narrow by luck.
_LARGE_RATIO = 1.3


class PassMethod(Method):
    def __init__(self, timing: Timing, phases: Sequence[Phase]) -> None:
        super().__init__(timing)
        self._phases = self._due = phases
        self._done = dict.fromkeys(phases, 0)
        # Of a round: expected, and then measured.
        self._loading = sum(map(loading_seconds, timing.trials))
        self._seconds = {phase: self._expected(phase) for phase in phases}

    def expected_seconds(self) -> float:
        return self._seconds_left(self.timing.schedule.time_budget)

    def rounds(self) -> Iterator[Sequence[Group]]:
        timing = self.timing
        while timing.groups and (due := self._next_phases()):
            self._due, self._started, self._spent = due, time.monotonic(), dict.fromkeys(self._phases, 0.0)
            yield timing.groups
            self._close_round(time.monotonic() - self._started)
        for phase in filter(self._lacks_a_round, self._phases):
            for trial in timing.trials:
                trial.record.note(timing.schedule.ran_out(f"round {self._done[phase] + 1} of {phase.name}"))

    def cycles(self, company: Sequence[Loaded]) -> Iterator[dict[Loaded, Slice]]:
        for phase in self._due:
            started = time.monotonic()
            # Alone, each phase is in every round, so one prompt is enough for each.
            is_short = not self.timing.by_turns and phase.call is Call.PROMPT
            taken = replace(phase, least_cycles=1, wished_cycles=0) if is_short else phase
            yield from take_turns(company, taken, phase.share * self.timing.allotted)
            self._spent[phase] += time.monotonic() - started

    def samples(self, loaded: Loaded) -> dict[str, Any] | None:
        found = {
            phase.name: samples_of(loaded, phase, are_paired=self.timing.by_turns) for phase in self._due
        }
        phases = {name: samples for name, samples in found.items() if samples}
        return {"phases": phases} if phases else None

    def progress(self, company: Sequence[Loaded]) -> str:
        parts = []
        for phase in self._due:
            findings = [
                f"{name} {ratio.value:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})"
                for name, ratio in self._ratios(phase)
                if ratio.low and ratio.high and ratio.high < _TELLING_SPAN * ratio.low
            ]
            found = f": {', '.join(findings)}" * bool(findings)
            parts.append(f"{phase.name.capitalize()}, round {self._done[phase] + 1}{found}.")
        elapsed = time.monotonic() - self._started
        left = self._seconds_left(self.timing.budget.seconds_left + elapsed) - elapsed
        return " ".join(parts).removesuffix(".") + with_time_left(left) * (bool(company) and left >= 1) + "."

    def forget_turns(self) -> None:
        self._due, self._done = self._phases, dict.fromkeys(self._phases, 0)
        for trial in self.timing.trials:
            trial.result.rounds = []

    @property
    def _owed(self) -> int:
        """The rounds that run whatever the time."""
        schedule = self.timing.schedule
        return schedule.rounds or (USUAL_ROUNDS if schedule.schedule == "rounds" else 1)

    def _planned(self, phase: Phase) -> int:
        return self.timing.schedule.rounds or (phase.rounds if self.timing.by_turns else USUAL_ROUNDS)

    def _seconds_left(self, most: float) -> float:
        def total(rounds: Callable[[Phase], int]) -> float:
            left = {phase: max(0, rounds(phase) - self._done[phase]) for phase in self._phases}
            return sum(count * self._seconds[phase] for phase, count in left.items()) + self._loading * max(
                left.values()
            )

        return max(total(lambda _: self._owed), min(total(self._planned), most))

    def _expected(self, phase: Phase) -> float:
        trials, schedule = self.timing.trials, self.timing.schedule
        cycle = sum(pass_seconds(trial, phase.call) for trial in trials)
        cycles = max(phase.least_cycles, (trials[0].result.case.new_tokens or 0) * (phase.call is Call.TOKEN))
        wished = min(phase.wished_cycles * cycle, phase.share * schedule.time_budget)
        return max(cycles * cycle, wished, phase.seconds * len(trials))

    def _next_phases(self) -> list[Phase]:
        chosen, seconds = [], self._loading
        for phase in self._phases:
            is_allowed = self.timing.budget.allows(seconds + self._seconds[phase])
            if self._done[phase] < self._owed or (
                is_allowed and (self._is_due(phase) or self._is_in_doubt(phase))
            ):
                chosen.append(phase)
                seconds += self._seconds[phase]
        return chosen

    def _close_round(self, seconds: float) -> None:
        status(self.progress([]))
        self._seconds |= {phase: self._spent[phase] for phase in self._due}
        self._loading = seconds - sum(self._seconds[phase] for phase in self._due)
        for phase in self._due:
            self._done[phase] += 1
            for trial in self.timing.trials:
                if trial.result.samples(phase.name):
                    spent = self._seconds[phase] + self._loading / len(self._due)
                    trial.result.samples(phase.name)[-1].spent_s = spent
        missing = self.timing.schedule.missing(self._done[self._phases[0]], self._planned(self._phases[0]))
        for trial in self.timing.trials:
            trial.record.save_unfinished(missing)

    def _is_due(self, phase: Phase) -> bool:
        timing, done, precision = self.timing, self._done[phase], self.timing.schedule.precision
        if precision:
            least = max(self._planned(phase), USUAL_ROUNDS if timing.by_turns else _LEAST_ALONE_FOR_PRECISION)
            return done < least or any(
                widest_margin(group, phase.name) > precision for group in timing.groups
            )
        if timing.schedule.rounds or not (done and timing.by_turns):
            return done < self._planned(phase)
        is_plain = done >= 2 and all(_is_beyond_doubt(group, phase.name) for group in timing.groups)
        is_past_its_share = (
            phase.share < 1 and (done + 1) * self._seconds[phase] > phase.share * timing.allotted
        )
        return done < phase.rounds and not (is_plain or is_past_its_share)

    def _lacks_a_round(self, phase: Phase) -> bool:
        """Where two rounds give every verdict, a third would only have narrowed the intervals."""
        verdicts = {verdict(ratio) for _, ratio in self._ratios(phase)}
        is_answered = self._done[phase] >= 2 and verdicts and not verdicts & {NOT_RESOLVED, None}
        return self._is_due(phase) and bool(self.timing.schedule.precision or not is_answered)

    def _is_in_doubt(self, phase: Phase) -> bool:
        timing, schedule, ratios = (
            self.timing,
            self.timing.schedule,
            [ratio for _, ratio in self._ratios(phase)],
        )
        if schedule.rounds or schedule.precision or not (schedule.seconds and timing.by_turns):
            return False
        if self._done[phase] < USUAL_ROUNDS:
            return any(map(_is_large_but_unresolved, ratios))
        has_time = (
            timing.budget.spent + self._loading + self._seconds[phase] <= _DOUBT_SHARE * timing.allotted
        )
        return has_time and self._done[phase] < _MOST_ROUNDS and any(map(is_close_call, ratios))

    def _ratios(self, phase: Phase) -> Iterator[tuple[str, Ratio]]:
        for baseline, *others in self.timing.groups:
            for trial in others:
                has_both = baseline.result.samples(phase.name) and trial.result.samples(phase.name)
                if has_both and (ratio := paired_ratio(baseline.result, trial.result, phase.name)):
                    case = trial.result.case
                    of_other_model = f"{case.model}/" * (case.model != baseline.result.case.model)
                    yield of_other_model + case.short_name, ratio


def _is_beyond_doubt(group: Group, phase: str) -> bool:
    """Sharp, and so far from 1 that stopping here cannot make a verdict false."""
    ratios = [paired_ratio(group[0].result, trial.result, phase) for trial in group[1:]]
    width = widest_margin(group, phase)
    return (
        width <= _SHARP
        and all(ratio and abs(math.log(ratio.value)) > 3 * width for ratio in ratios)
        and bool(ratios)
    )


def _is_large_but_unresolved(ratio: Ratio) -> bool:
    """As with a large model's two prompts, which say too little of their noise."""
    return verdict(ratio) == NOT_RESOLVED and max(ratio.value, 1 / ratio.value) > _LARGE_RATIO
