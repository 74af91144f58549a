"""Times cases in rounds, so that a drifting machine slows all variants alike.

One case runs at a time, in processes of its own, so memory never holds two variants.
"""

import contextlib
import functools
import itertools
import random
import time
from collections.abc import Iterator, Mapping, Sequence

from ovbench.bench.bandwidth import measure_bandwidth
from ovbench.bench.conditions import Watch
from ovbench.bench.engines.runner import ProgramFailed, Runner
from ovbench.bench.pinning import pin
from ovbench.child import TimeLimit, explain
from ovbench.console import Progress, format_seconds, say, warn
from ovbench.errors import Skipped
from ovbench.options import RunOptions
from ovbench.results.rows import widest_margin

_LEAST_ROUNDS_FOR_PRECISION = 5  # With fewer, an interval is too often narrow by luck.

Group = list[Runner]  # Cases that are compared with each other.


def run_rounds(runners: Sequence[Runner], options: RunOptions) -> None:
    """Results are saved after every round, but read as `ok` only once all rounds are in."""
    progress = Progress(f"Preparing {len(runners)} cases and recording their kernels", len(runners))
    groups: dict[object, Group] = {}
    limits = {runner: TimeLimit(options.time_limit) for runner in runners}
    for runner in runners:
        with _ending_on_error(runner), limits[runner].running():
            pin(runner.record, options)
            runner.prepare()
            groups.setdefault(_comparison(runner), []).append(runner)
        progress.advance()
    if groups:
        timer = _Timer(list(groups.values()), options.rounds, limits)
        timer.run_planned_rounds()
        if options.precision:
            timer.tighten(options.precision, options.time_budget)


class _Timer:
    def __init__(self, groups: list[Group], rounds: int, limits: Mapping[Runner, TimeLimit]) -> None:
        self._groups = groups
        self._limits = limits
        self._rounds = rounds
        self._started = time.monotonic()
        self._durations: dict[Runner, float] = {}

    def run_planned_rounds(self) -> None:
        cases = sum(map(len, self._groups))
        progress = Progress(f"Timing {cases} cases in {self._rounds} rounds", cases * self._rounds)
        for number in range(1, self._rounds + 1):
            for _ in self._round(self._groups):
                owed = {runner: self._rounds - len(runner.record.result.rounds) for runner in self._alive()}
                progress.advance(time_left(owed, self._durations))
            if not self._alive() and number < self._rounds:
                return

    def tighten(self, precision: float, budget: float) -> None:
        while loose := {
            tuple(group): margin for group in self._groups if (margin := _margin(group)) > precision
        }:
            next_round = sum(self._durations[runner] for group in loose for runner in group)
            if time.monotonic() - self._started + next_round > budget:
                break
            say(f"Adding a round of {sum(map(len, loose))} cases, for an interval of {precision:.1%} ...")
            for _ in self._round([group for group in self._groups if tuple(group) in loose]):
                pass
        for runner in itertools.chain(*loose):
            runner.record.note(
                f"The time ran out before --precision {precision * 100:g}%. Raise --time-budget."
            )
            runner.record.save()

    def _alive(self) -> list[Runner]:
        return list(itertools.chain(*self._groups))

    def _round(self, groups: Sequence[Group]) -> Iterator[None]:
        """Cases that are compared run next to each other, in a new order each round."""
        bandwidth = functools.cache(measure_bandwidth)
        for group in groups:
            for runner in random.sample(group, len(group)):
                case, started, ended = runner.record.result.case, time.monotonic(), True
                with _ending_on_error(runner):
                    limit = (
                        bandwidth(case.threads)
                        if (case.workload, case.device) == ("generate", "cpu")
                        else None
                    )
                    watch = Watch()
                    with self._limits[runner].running():
                        measured = runner.measure()
                    measured.conditions, measured.bandwidth = watch.conditions(), measured.bandwidth or limit
                    runner.record.result.rounds.append(measured)
                    self._save(runner)
                    ended = False
                if ended:
                    group.remove(runner)
                self._durations[runner] = time.monotonic() - started
                yield

    def _save(self, runner: Runner) -> None:
        done = len(runner.record.result.rounds)
        if done >= self._rounds:
            runner.record.end("ok")
        else:
            runner.record.end("failed", f"Unfinished: {done} of {self._rounds} rounds are in. Run it again.")


def time_left(rounds_owed: Mapping[Runner, int], durations: Mapping[Runner, float]) -> str:
    """A case takes what it took before, or what its like took. A workload not yet seen is not guessed."""
    of_like = {_comparison(runner): seconds for runner, seconds in durations.items()}
    known = {runner: durations.get(runner, of_like.get(_comparison(runner))) for runner in rounds_owed}
    total = sum(rounds_owed[runner] * seconds for runner, seconds in known.items() if seconds)
    return f"{'over' if None in known.values() else 'about'} {format_seconds(total)}"


def _comparison(runner: Runner) -> object:
    # A first round fills in the streams, which the runtime chooses.
    return runner.record.result.case.without_variant().model_copy(update={"streams": None})


def _margin(group: Group) -> float:
    if any(len(runner.record.result.rounds) < _LEAST_ROUNDS_FOR_PRECISION for runner in group):
        return float("inf")
    return widest_margin([runner.record for runner in group])


@contextlib.contextmanager
def _ending_on_error(runner: Runner) -> Iterator[None]:
    try:
        yield
    except Skipped as reason:
        runner.record.end("skipped", str(reason))
    except Exception as error:
        case = runner.record.result.case
        runner.record.result.failure_log = error.log if isinstance(error, ProgramFailed) else None
        runner.record.end("failed", str(explain(error)))
        warn(f"{case.variant}, {case.workload} failed: {runner.record.result.reason}")
