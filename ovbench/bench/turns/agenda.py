"""What is timed next, and when to stop. The time goes where it tells most: to decoding."""

import itertools
import math
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from ovbench.bench.budget import Budget
from ovbench.bench.settings import USUAL_ROUNDS, Schedule
from ovbench.bench.trial import Group, Trial, widest_margin
from ovbench.bench.turns.forecast import expected_seconds
from ovbench.bench.turns.room import Room
from ovbench.bench.turns.table import Share, Table
from ovbench.engines.workloads import LEAST_STEPS
from ovbench.results.schema import Phase
from ovbench.results.speedups import NOT_RESOLVED, is_close_call, paired_ratio, verdict
from ovbench.results.statistics import Ratio
from ovbench.system.console import StatusLine, counted, format_bytes, format_seconds, say

_SHARP = 0.04
_TELLING_SPAN = 4  # Of an interval so far. The first few cycles give one that says nothing.
_WISHED_PROMPTS = 8
_PROMPTS_SHARE = 0.2  # Of the time budget.
_STEP_SHARE = 0.25  # Of --seconds, beside `generate`.
_DOUBT_SHARE = 0.15  # Of the time budget. Close calls get more rounds until so much of it is spent.
_MOST_ROUNDS = 8
_LARGE_RATIO = 1.3


@dataclass(eq=False)
class _Topic:
    """One phase of the cases that do the same work, on whichever engine."""

    phase: Phase
    all_groups: list[Group]
    share: Share
    planned: int  # Rounds.
    seconds: float  # Of a round: expected, and then measured.
    done: int = 0
    room: Room = field(default_factory=Room)

    @property
    def groups(self) -> list[Group]:
        alive = ([trial for trial in group if not trial.has_ended] for group in self.all_groups)
        return [group for group in alive if group]


def time_by_turns(groups: Sequence[Group], schedule: Schedule, budget: Budget) -> list[tuple[Group, str]]:
    """Returns the groups that cannot take turns, each with the reason."""
    return _Agenda(groups, schedule, budget).work_through() if groups else []


class _Agenda:
    def __init__(self, groups: Sequence[Group], schedule: Schedule, budget: Budget) -> None:
        self._schedule, self._budget, self._line = schedule, budget, StatusLine()
        self._refused: list[tuple[Group, str]] = []
        works: dict[Hashable, list[Group]] = {}
        for group in groups:
            works.setdefault(_work(group[0]), []).append(group)
        generating = [work for work in works.values() if work[0][0].result.case.workload == "generate"]
        stepping = [work for work in works.values() if work not in generating]
        seconds = schedule.seconds
        wished = _WISHED_PROMPTS if seconds else 0
        prompts = Share(seconds, 2, wished, _PROMPTS_SHARE * schedule.time_budget / max(1, len(generating)))
        steps = Share(seconds * (_STEP_SHARE if generating else 1), LEAST_STEPS)
        self._topics = [
            *(
                self._topic("decode", topic, Share(seconds, LEAST_STEPS), USUAL_ROUNDS)
                for topic in generating
            ),
            *(self._topic("prefill", topic, prompts, 1) for topic in generating),
            *(self._topic("step", topic, steps, 1 if generating else USUAL_ROUNDS) for topic in stepping),
        ]

    def work_through(self) -> list[tuple[Group, str]]:
        trials = dict.fromkeys(trial for topic in self._topics for trial in itertools.chain(*topic.groups))
        for trial in trials:
            trial.result.schedule = "turns"
        say(
            f"Timing {counted(len(trials), 'case')} by turns, in roughly "
            f"{format_seconds(self._seconds_left())} ..."
        )
        while topic := min(filter(self._is_next, self._topics), key=lambda topic: topic.done, default=None):
            self._run_round(topic)
        for topic in filter(self._is_due, self._topics):
            for trial in itertools.chain(*topic.groups):
                trial.record.note(self._schedule.ran_out(f"round {topic.done + 1} of {topic.phase}"))
        for trial in (trial for trial in trials if trial.result.schedule == "turns"):
            trial.finish()
        return self._refused

    def _topic(self, phase: Phase, groups: list[Group], share: Share, usual_rounds: int) -> _Topic:
        """The phases of one work share their list of groups."""
        expected = expected_seconds(list(itertools.chain(*groups)), phase, share)
        return _Topic(phase, groups, share, self._schedule.rounds or usual_rounds, expected)

    def _is_due(self, topic: _Topic) -> bool:
        precision, groups = self._schedule.precision, topic.groups
        if precision:
            is_loose = (
                any(widest_margin(group, topic.phase) > precision for group in groups) if topic.done else True
            )
            return bool(groups) and (is_loose or topic.done < max(topic.planned, USUAL_ROUNDS))
        may_stop = topic.done >= 2 and not self._schedule.rounds
        is_plain = may_stop and all(_is_beyond_doubt(group, topic.phase) for group in groups)
        return bool(groups) and topic.done < topic.planned and not is_plain

    def _is_next(self, topic: _Topic) -> bool:
        is_owed = topic.done < (self._schedule.rounds or 1)
        is_allowed = is_owed or self._budget.allows(topic.seconds)
        return is_allowed and (self._is_due(topic) or self._is_worth_another(topic))

    def _is_worth_another(self, topic: _Topic) -> bool:
        schedule = self._schedule
        if schedule.rounds or schedule.precision or not schedule.seconds:
            return False
        if topic.done < USUAL_ROUNDS:
            return any(_has(_is_large_but_unresolved, group, topic.phase) for group in topic.groups)
        spare_seconds = self._budget.seconds_left - (1 - _DOUBT_SHARE) * schedule.time_budget
        return (
            topic.done < _MOST_ROUNDS
            and topic.seconds <= spare_seconds
            and any(_has(is_close_call, group, topic.phase) for group in topic.groups)
        )

    def _seconds_left(self) -> float:
        """For the planned rounds."""
        owed, planned = (
            sum(max(0, rounds(topic) - topic.done) * topic.seconds for topic in self._topics if topic.groups)
            for rounds in (lambda _: self._schedule.rounds or 1, lambda topic: topic.planned)
        )
        return max(owed, min(planned, self._budget.seconds_left))

    def _run_round(self, topic: _Topic) -> None:
        topic.room.look()
        started, table, is_whole = time.monotonic(), Table(topic.phase, topic.room), False
        waiting = set(itertools.chain(*topic.groups))

        def describe() -> str:
            table.write()
            return self._describe(
                topic, self._seconds_left() - min(topic.seconds, time.monotonic() - started)
            )

        try:
            while company := topic.room.next_company(self._groups_with_room(topic), waiting):
                if table.seat(company):
                    for _ in table.take_turns(topic.share):
                        self._line.show(describe, seconds_between_redraws=1)
                    waiting -= set(company)
            is_whole = True
        finally:
            table.clear(orderly=is_whole)
            for trial in (trial for group, _ in self._refused for trial in group):
                trial.result.rounds, trial.result.schedule = [], "rounds"
        topic.seconds = time.monotonic() - started
        left = self._seconds_left() - topic.seconds * (topic.done < topic.planned)
        say(self._describe(topic, left))
        topic.done += 1
        for trial in itertools.chain(*topic.groups):
            trial.record.save_unfinished(self._schedule.missing(topic.done, topic.planned))

    def _groups_with_room(self, topic: _Topic) -> list[Group]:
        for group in list(topic.all_groups):
            alive = [trial for trial in group if not trial.has_ended]
            if not topic.room.holds_pairs(alive):
                topic.all_groups.remove(group)
                reason = f"two of its variants do not fit {format_bytes(topic.room.size)} of memory"
                self._refused.append((alive, reason))
        return topic.groups

    def _describe(self, topic: _Topic, seconds_left: float) -> str:
        findings = []
        for baseline, *others in topic.groups:
            for trial in others:
                case, ratio = trial.result.case, paired_ratio(baseline.result, trial.result, topic.phase)
                name = case.short_name
                findings += (
                    [f"{name} {ratio.value:.2f}x ({ratio.low:.2f}-{ratio.high:.2f})"]
                    if ratio and ratio.low and ratio.high and ratio.high < _TELLING_SPAN * ratio.low
                    else []
                )
        left = f" (about {format_seconds(seconds_left)} left)" if seconds_left >= 1 else ""
        found = f": {', '.join(findings)}" if findings else "."
        return f"{topic.phase.capitalize()}, round {topic.done + 1}{left}{found}"


def _is_beyond_doubt(group: Group, phase: Phase) -> bool:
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


def _has(is_such: Callable[[Ratio], bool], group: Group, phase: Phase) -> bool:
    ratios = (paired_ratio(group[0].result, trial.result, phase) for trial in group[1:])
    return any(ratio and is_such(ratio) for ratio in ratios)


def _work(trial: Trial) -> Hashable:
    """A GPU's cases stay apart: they would share its memory, and it slows down when it idles."""
    case = trial.result.case
    work = (case.model, case.workload, case.batch, case.context, case.new_tokens, case.threads, case.sockets)
    return work if case.device == "cpu" else trial.comparison
