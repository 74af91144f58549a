"""Which loads are served next, by whom together, and when to stop."""

import math
import time
from collections.abc import Iterator, Sequence

from ovbench.bench.budget import Budget
from ovbench.bench.serving.capacity import is_far_below, next_users
from ovbench.bench.serving.time_slices import Allowance, serve_by_turns, serving_setup
from ovbench.bench.settings import Schedule
from ovbench.bench.trial import Group, Trial
from ovbench.bench.turns.room import Room
from ovbench.results.schema import AUTO_USERS, MOST_USERS
from ovbench.results.serving import Load, bracket, load_ratio, loads_of
from ovbench.system.console import counted, number, say

_WISHED_SHARE = 0.3  # Of the time budget, for more requests than the least.
_STEPS_OF_A_SEARCH = 3  # That want those.


def time_serving(groups: Sequence[Group], schedule: Schedule, budget: Budget) -> None:
    loads = sum(_STEPS_OF_A_SEARCH if _searches(group[0]) else 1 for group in groups) * (schedule.rounds or 1)
    wished = _WISHED_SHARE * schedule.time_budget / loads * bool(schedule.seconds)
    for index, group in enumerate(groups):
        _Agenda(group, schedule, Budget(budget.seconds_left / (len(groups) - index)), wished).work_through()


class _Agenda:
    def __init__(self, group: Group, schedule: Schedule, budget: Budget, wished_seconds: float) -> None:
        self._group, self._schedule, self._budget, self._wished = group, schedule, budget, wished_seconds
        self._seconds = 0.0  # Of the last step.

    def work_through(self) -> None:
        if _searches(self._group[0]):
            self._search()
        else:
            self._serve(self._alive)
        done = 1
        while done < (self._schedule.rounds or 1) or (self._is_loose() and self._has_time(done)):
            self._repeat()
            done += 1
        for trial in self._alive:
            trial.finish()

    @property
    def _alive(self) -> Group:
        return [trial for trial in self._group if not trial.has_ended]

    def _search(self) -> None:
        most = dict.fromkeys(
            self._group, min(MOST_USERS, self._group[0].result.case.batched_tokens or MOST_USERS)
        )
        while True:
            leaps = all(is_far_below(loads_of(trial.result)) for trial in self._alive)
            due = [trial for trial in self._alive if _aim(trial, most, leaps=leaps)]
            if not due or (self._seconds and not self._budget.allows(self._seconds)):
                break
            self._serve(due)
        for trial in self._alive:
            kept, broken = bracket(loads_of(trial.result))
            if kept and trial in due:
                known = (
                    f"between {kept.users} and {broken.users}"
                    if broken and broken.users
                    else f"{kept.users} or more"
                )
                trial.record.note(f"The time ran out: its capacity is {known}. Raise --time-budget.")
            elif kept and not broken:
                trial.record.note(
                    f"It keeps the SLO for {kept.users} users, and no more were tried. {_limit(trial)}"
                )

    def _repeat(self) -> None:
        counts = {trial: [load.users for load in loads_of(trial.result)] for trial in self._alive}
        for users in sorted(
            {users for count in counts.values() for users in count}, key=lambda users: users or 0
        ):
            due = [trial for trial in self._alive if users in counts[trial]]
            for trial in due:
                serving_setup(trial).users = users
            self._serve(due)

    def _is_loose(self) -> bool:
        if not self._schedule.precision or not self._alive:
            return False
        baseline, *others = (loads_of(trial.result) for trial in self._alive)
        ratios = [
            found[0]
            for theirs in baseline
            for ours in (load for other in others for load in other if load.users == theirs.users)
            if (found := load_ratio(theirs, ours, same_run=True)) and found[1]
        ]
        return any(
            math.sqrt((ratio.high or math.inf) / (ratio.low or 1)) - 1 > self._schedule.precision
            for ratio in ratios
        )

    def _has_time(self, done: int) -> bool:
        if self._budget.allows(self._seconds * max(len(loads_of(trial.result)) for trial in self._alive)):
            return True
        for trial in self._alive:
            trial.record.note(self._schedule.ran_out(f"round {done + 1}"))
        return False

    def _serve(self, trials: Group) -> None:
        started, companies = time.monotonic(), list(self._companies(trials))
        for company in companies:
            share = 1 / len(companies)
            allowance = Allowance(
                self._schedule.seconds, share * self._wished, share * self._budget.seconds_left
            )
            serve_by_turns(company, allowance, " and ".join(dict.fromkeys(map(_load_name, company))))
        self._seconds = time.monotonic() - started
        for trial in (trial for trial in trials if not trial.has_ended):
            trial.record.save_unfinished("not all its loads were served")
            (load,) = (load for load in loads_of(trial.result) if load.users == serving_setup(trial).users)
            say(f"{trial.result.case.short_name}, {_load_name(trial)}: {_describe(load)}.")

    def _companies(self, trials: Group) -> Iterator[Group]:
        room, waiting = Room(), set(trials)
        takes_turns = self._schedule.schedule == "turns" and room.holds_pairs(trials)
        for trial in trials:
            trial.result.schedule = "turns" if takes_turns else "rounds"
            if not takes_turns and self._schedule.schedule == "turns":
                trial.record.note("It served alone, not by turns, as two variants do not fit the memory.")
        if not takes_turns:
            yield from ([trial] for trial in trials)
        while takes_turns and waiting:
            company = room.next_company([trials], waiting)
            waiting -= set(company)
            yield company


def _searches(trial: Trial) -> bool:
    return trial.result.case.users == AUTO_USERS


def _aim(trial: Trial, most: dict[Trial, int], *, leaps: bool) -> bool:
    """Sets its next count of users, as far as memory allows. False when there is none."""
    setup, loads = serving_setup(trial), loads_of(trial.result)
    while users := next_users(loads, most[trial], leaps=leaps):
        setup.users = users
        if users == 1 or not setup.misfit():
            return True
        most[trial] = users * 7 // 8
        if bracket(loads)[1]:
            break
    return False


def _limit(trial: Trial) -> str:
    return (
        serving_setup(trial).misfit()
        or "Memory, --batched-tokens or the most that ovbench tries is the limit."
    )


def _load_name(trial: Trial) -> str:
    users = serving_setup(trial).users
    return counted(users, "user") if users else f"{trial.result.case.rate:g} requests a second"


def _describe(load: Load) -> str:
    first, later = (number(load.percentile(key, 99) or 0) for key in ("ttft_ms", "tpot_ms"))
    verdict = "" if not load.slo else ", within the SLO" if load.strain <= 1 else ", past the SLO"
    return f"{number(load.tokens_per_s)} tokens/s; p99 {first} ms and {later} ms a token{verdict}"
