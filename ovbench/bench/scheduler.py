"""Times cases by turns or in rounds, so that a drifting machine slows all variants alike."""

from collections.abc import Hashable, Sequence

from ovbench.bench.rounds import time_in_rounds
from ovbench.bench.settings import Schedule
from ovbench.bench.trial import Trial, with_baseline_first
from ovbench.bench.turns.agenda import time_by_turns
from ovbench.system.console import Progress, say


def time_trials(trials: Sequence[Trial], schedule: Schedule) -> None:
    """Results are saved after every round, but read as `ok` only once no further round is due."""
    if not trials:
        return
    for trial in trials:
        trial.record.save_unfinished("it was not timed")
    try:
        _time(_prepare(trials, schedule), schedule)
    except KeyboardInterrupt:
        for trial in (trial for trial in trials if trial.result.rounds and not trial.has_ended):
            trial.result.cut_short = True
            trial.record.note("It was cut short by Ctrl-C, and has fewer samples than were asked for.")
            trial.finish()
        raise


def _prepare(trials: Sequence[Trial], schedule: Schedule) -> list[list[Trial]]:
    """The cases that are compared with each other, the baseline first."""
    progress = Progress(f"Preparing {len(trials)} cases", len(trials))
    groups: dict[Hashable, list[Trial]] = {}
    for trial in trials:
        trial.prepare(schedule.seconds)
        if not trial.has_ended:
            groups.setdefault(trial.comparison, []).append(trial)
        progress.advance()
    return list(map(with_baseline_first, groups.values()))


def _time(groups: list[list[Trial]], schedule: Schedule) -> None:
    if schedule.schedule == "turns":
        refused = [(group, reason) for group in groups if (reason := group[0].setup.why_no_turns())]
        refused += time_by_turns([group for group in groups if not group[0].setup.why_no_turns()], schedule)
        for group, reason in refused:
            say(f"{group[0].result.case.model}, {group[0].result.case.workload}: in rounds, as {reason}.")
            for trial in group:
                trial.record.note(f"It was timed in rounds, not by turns, as {reason}.")
        groups = [group for group, _ in refused]
    if groups:
        time_in_rounds(groups, schedule)
