"""Times cases by turns or in rounds, so that a drifting machine slows all variants alike."""

from collections.abc import Sequence

from ovbench.bench.budget import Budget
from ovbench.bench.comparing import compared_groups
from ovbench.bench.rounds import time_in_rounds
from ovbench.bench.serving.agenda import time_serving
from ovbench.bench.settings import Schedule
from ovbench.bench.trial import Group, Trial
from ovbench.bench.turns.agenda import time_by_turns
from ovbench.results.schema import CUT_SHORT, SERVE
from ovbench.system.console import Progress, counted, say


def time_trials(trials: Sequence[Trial], schedule: Schedule) -> None:
    """Results are saved after every round, but read as `ok` only once no further round is due."""
    if not trials:
        return
    for trial in trials:
        trial.record.save_unfinished("it was not timed")
    try:
        groups, budget = _prepare(trials, schedule), Budget(schedule.time_budget)
        serving = [group for group in groups if group[0].result.case.workload == SERVE]
        others = [group for group in groups if group not in serving]
        _time(others, schedule, Budget(schedule.time_budget * len(others) / max(1, len(groups))))
        if serving:
            time_serving(serving, schedule, budget)
    except KeyboardInterrupt:
        for trial in (trial for trial in trials if trial.result.rounds and not trial.has_ended):
            trial.result.cut_short = True
            trial.result.notes.append(CUT_SHORT)
            trial.finish()
        raise


def _prepare(trials: Sequence[Trial], schedule: Schedule) -> list[Group]:
    progress = Progress(f"Preparing {counted(len(trials), 'case')}", len(trials))
    for trial in trials:
        trial.prepare(schedule.seconds)
        progress.advance()
    return compared_groups(trial for trial in trials if not trial.has_ended)


def _time(groups: list[Group], schedule: Schedule, budget: Budget) -> None:
    if schedule.schedule == "turns":
        reasons = [
            next(filter(None, (member.setup.why_no_turns() for member in group)), None) for group in groups
        ]
        judged = list(zip(groups, reasons, strict=True))
        refused = [(group, reason) for group, reason in judged if reason]
        refused += time_by_turns([group for group, reason in judged if not reason], schedule, budget)
        for group, reason in refused:
            say(f"{group[0].result.case.model}, {group[0].result.case.workload}: in rounds, as {reason}.")
            for trial in group:
                trial.record.note(f"It was timed in rounds, not by turns, as {reason}.")
        groups = [group for group, _ in refused]
    if groups:
        time_in_rounds(groups, schedule, budget)
