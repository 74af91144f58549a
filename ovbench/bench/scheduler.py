"""Times cases in rounds, so that a drifting machine slows all variants alike."""

import contextlib
import random
import time
from collections.abc import Iterator, Mapping, Sequence

from ovbench.bench.engines.runner import ProgramFailed, Runner, Skipped
from ovbench.child import explain
from ovbench.console import Progress, format_seconds, warn


def run_rounds(runners: Sequence[Runner], rounds: int) -> None:
    """Results are saved after every round, but read as `ok` only once all rounds are in."""
    progress = Progress(f"Preparing {len(runners)} cases and recording their kernels", len(runners))
    for runner in runners:
        with _ending_on_error(runner):
            runner.prepare()
        progress.advance()
    ready = [runner for runner in runners if runner.record.result.status == "planned"]
    if not ready:
        return
    progress = Progress(f"Timing {len(ready)} cases in {rounds} rounds", len(ready) * rounds)
    order = [runner for _ in range(rounds) for runner in round_order(ready, random.Random())]
    ended: set[Runner] = set()
    durations: dict[Runner, float] = {}
    for position, runner in enumerate(order, start=1):
        if runner not in ended:
            started = time.monotonic()
            ended.add(runner)
            with _ending_on_error(runner):
                measured = runner.record.result.rounds
                measured.append(runner.measure())
                if len(measured) == rounds:
                    runner.record.end("ok")
                else:
                    runner.record.end(
                        "failed", f"Unfinished: {len(measured)} of {rounds} rounds are in. Run it again."
                    )
                    ended.remove(runner)
            durations[runner] = time.monotonic() - started
        progress.advance(time_left([runner for runner in order[position:] if runner not in ended], durations))


def time_left(pending: Sequence[Runner], durations: Mapping[Runner, float]) -> str:
    """A case takes what it took before, or what its workload took. A workload not yet seen is not guessed."""
    by_workload = {
        runner.record.result.case.without_variant(): seconds for runner, seconds in durations.items()
    }
    known = [
        durations.get(runner, by_workload.get(runner.record.result.case.without_variant()))
        for runner in pending
    ]
    return f"{'over' if None in known else 'about'} {format_seconds(sum(filter(None, known)))}"


def round_order(runners: Sequence[Runner], shuffler: random.Random) -> list[Runner]:
    """Cases that are compared run next to each other, in a new order each round."""
    groups: dict[object, list[Runner]] = {}
    for runner in runners:
        groups.setdefault(runner.record.result.case.without_variant(), []).append(runner)
    return [runner for group in groups.values() for runner in shuffler.sample(group, len(group))]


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
