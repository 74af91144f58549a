"""The one loop that times every workload: load cases, ask each for a slice in turn, and save the samples."""

import itertools
import random
from collections.abc import Callable, Mapping, Sequence

from ovbench.bench.timing.budget import Budget
from ovbench.bench.timing.comparing import compared_groups
from ovbench.bench.timing.conditions import Watch
from ovbench.bench.timing.loaded import Loaded, Slice, running
from ovbench.bench.timing.memory import Crowded, MemoryBudget
from ovbench.bench.timing.method import Method, Timing
from ovbench.bench.timing.schedule import Schedule
from ovbench.bench.timing.trial import Group, Trial, alive
from ovbench.results.schema import CUT_SHORT
from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.console import (
    Progress,
    StatusLine,
    announce,
    counted,
    format_bytes,
    say,
)
from ovbench.system.machine import usable_cpus
from ovbench.system.processes import checking

_cycle_numbers = itertools.count()


def time_trials(
    works: Sequence[Sequence[Trial]],
    methods: Mapping[str, Callable[[Timing], Method]],
    schedule: Schedule,
    *,
    as_one: bool = False,
) -> None:
    """`methods` are by workload. A result is saved after every round, and is `ok` after the last."""
    trials = list(itertools.chain(*works))
    try:
        progress = Progress(f"Preparing {counted(len(trials), 'case')}", len(trials))
        for trial in trials:
            trial.prepare(schedule)
            progress.advance()
        chosen = [
            methods[str(work[0].result.case.workload)](
                Timing(compared_groups(work, as_one=as_one), schedule, methods.keys())
            )
            for work in alive(works)
        ]
        _share_the_time(chosen, schedule)
    except KeyboardInterrupt:
        for trial in (trial for trial in trials if trial.result.rounds and not trial.has_ended):
            trial.result.cut_short, trial.result.key = True, None
            trial.result.notes.append(CUT_SHORT)
            trial.finish()
        raise


def _share_the_time(methods: Sequence[Method], schedule: Schedule) -> None:
    """By their expected times. The quickest go first, and what they leave goes to the others."""
    expected = {method: method.expected_seconds() for method in methods}
    whole, total = Budget(schedule.time_budget), sum(expected.values())
    if cases := sum(len(method.timing.trials) for method in methods):
        how = "by turns" if schedule.schedule == "turns" else "in rounds"
        announce(f"Timing {counted(cases, 'case')} {how}", total)
    for method in sorted(methods, key=expected.__getitem__):
        method.timing.allotted = schedule.time_budget * expected[method] / total
        method.timing.budget = Budget(whole.seconds_left * expected[method] / sum(expected.values()))
        del expected[method]
        _Scheduler(method).run()


class _Scheduler:
    def __init__(self, method: Method) -> None:
        self._method, self._timing = method, method.timing
        self._memory, self._line = MemoryBudget(), StatusLine()

    def run(self) -> None:
        timing = self._timing
        timing.by_turns = timing.schedule.schedule == "turns"
        for trial in timing.trials:
            trial.result.schedule = timing.schedule.schedule
        for trial in timing.trials:
            if timing.by_turns and (reason := trial.setup.why_no_turns()):
                self._go_alone(reason)
        for groups in self._method.rounds():
            self._memory.look()
            waiting = set(itertools.chain(*groups))
            while company := self._next_company(groups, waiting):
                if self._time(company):
                    waiting -= set(company)
        for trial in timing.trials:
            trial.finish()

    def _next_company(self, groups: Sequence[Group], waiting: set[Trial]) -> list[Trial]:
        groups = alive(groups)
        if self._timing.by_turns and not all(map(self._memory.holds_pairs, groups)):
            self._go_alone(f"two of its variants do not fit {format_bytes(self._memory.size)} of memory")
            waiting.update(*groups)
        if self._timing.by_turns:
            return self._memory.next_company(groups, waiting)
        # Cases that are compared run next to each other, in a new order each round.
        due = ([trial for trial in group if trial in waiting] for group in groups)
        return next((random.sample(group, 1) for group in due if group), [])

    def _go_alone(self, reason: str) -> None:
        timing, case = self._timing, self._timing.trials[0].result.case
        say(f"{case.model}, {case.workload}: in rounds, as {reason}.")
        timing.by_turns = False
        for trial in timing.trials:
            trial.result.schedule = "rounds"
            trial.record.note(f"It was timed in rounds, not by turns, as {reason}.")
        self._method.forget_turns()

    def _time(self, trials: list[Trial]) -> bool:
        """False when they turn out not to fit together. The memory budget then knows better."""
        probes = {trial.bandwidth_probe() for trial in trials}
        bandwidths = {probe: measure_bandwidth(*probe) for probe in probes if probe}
        watch, company = Watch(), list[Loaded]()

        def write() -> None:
            conditions = watch.conditions()
            for loaded in running(company):
                if samples := self._method.samples(loaded):
                    limit = bandwidths[probe] if (probe := loaded.trial.bandwidth_probe()) else None
                    of_machine = None if loaded.trial.setup.is_remote else conditions
                    loaded.write(samples | {"conditions": of_machine, "bandwidth": limit})

        def describe() -> str:
            write()
            return self._method.progress(running(company))

        try:
            if not self._load(trials, company):
                return False
            for slices in self._method.cycles(company):
                self._cycle(slices, describe)
            for loaded in running(company):
                with loaded.working():
                    loaded.take_last_report()
                loaded.close()
        finally:
            for loaded in company:
                loaded.close()
            write()
        return True

    def _load(self, trials: list[Trial], company: list[Loaded]) -> bool:
        """Loading uses one core. It is first done alone, to see what it takes of time and memory."""
        trials = random.sample(
            trials, len(trials)
        )  # Where a process's memory lies can depend on who came first.
        at_once = usable_cpus() if all(map(self._memory.has_seen, trials)) else 1
        for start in range(0, len(trials), at_once):
            company += (new := [Loaded(trial) for trial in trials[start : start + at_once]])
            for loaded in new:
                with loaded.working():
                    loaded.start()
            for loaded in running(new):
                others = [other.trial for other in running(company) if other is not loaded]
                with loaded.working():
                    self._wait_for(loaded, others, alone=len(new) == 1)
                if not self._memory.fits([other.trial for other in running(company)]):
                    return False
        return True

    def _wait_for(self, loaded: Loaded, others: list[Trial], *, alone: bool) -> None:
        try:
            with checking(self._memory.require_reserve if others else lambda _: None):
                self._memory.saw(loaded.trial, loaded.wait_until_ready(alone=alone))
            loaded.pause()
        except Crowded:
            self._memory.saw_no_room_for(loaded.trial, others)

    def _cycle(self, slices: Mapping[Loaded, Slice], describe: Callable[[], str]) -> None:
        number, turns = next(_cycle_numbers), {}
        for loaded in random.sample(list(slices), len(slices)):
            with loaded.working():
                turns[loaded] = loaded.run(number, slices[loaded])
                if self._timing.by_turns:
                    loaded.pause()
            self._line.show(describe, seconds_between_redraws=1)
        for loaded, turn in turns.items():  # Only a whole cycle counts.
            loaded.turns.append(turn)
