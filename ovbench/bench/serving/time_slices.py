"""Loaded cases serve their loads by turns, in short time slices."""

import functools
import itertools
import math
import random
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from ovbench.bench.conditions import Watch
from ovbench.bench.scripts import write_script
from ovbench.bench.trial import Trial
from ovbench.engines.genai.setup import ServingSetup
from ovbench.errors import OvbenchError
from ovbench.results.schema import AUTO_USERS, Round
from ovbench.results.serving import REQUESTS_FOR_P99, Load, loads_of
from ovbench.system.console import StatusLine, say

_SLICE_SECONDS = 0.25
_LEAST_REQUESTS, _FEWEST_REQUESTS = 16, 4  # The second when the time budget is spent.
_LEAST_SLICES = 8
_cycle_numbers = itertools.count()


@dataclass(frozen=True)
class Allowance:
    """For the cases that take turns, in seconds."""

    least: float  # Of each one's work.
    wished: float  # To get enough requests for a p99.
    most: float


def serving_setup(trial: Trial) -> ServingSetup:
    assert isinstance(trial.setup, ServingSetup)
    return trial.setup


class _Seat:
    requests = requests_before = 0
    seconds = 0.0
    is_drained = has_throughput = False

    def __init__(self, trial: Trial, closing: ExitStack) -> None:
        self.trial, self.setup, self._closing = trial, serving_setup(trial), closing

    def load(self) -> None:
        self._session = self._closing.enter_context(self.setup.open())
        self._session.ready()
        self._session.worker.pause()

    def time_slice(self, count: int, cycle: int) -> None:
        requests, seconds, self.has_throughput = self._session.worker.call("time_slice", count, cycle)
        self._session.worker.pause()
        self.requests_before = self.requests
        self.requests, self.seconds = self.requests + requests, self.seconds + seconds

    def drain(self) -> None:
        self.is_drained = self._session.worker.call("drain", 2 * _SLICE_SECONDS)
        self._session.worker.pause()

    def save(self, saved: list[Round]) -> None:
        report, record = self._session.report(), self.trial.record
        self.setup.take_report(report)
        measured = Round.model_validate(report | {"peak_rss_mb": self._session.worker.peak_rss_mb()})
        assert measured.served
        if all(request.failure for request in measured.served.requests) and not record.result.rounds:
            raise OvbenchError(f"Every request failed. {measured.served.requests[0].failure}")
        figures = Load(self.setup.users, [measured], None).figures()
        part = f"_u{self.setup.users}" * (record.result.case.users == AUTO_USERS)
        measured.served.script = write_script(record, self.setup.script(self.requests), figures, part).name
        record.result.rounds.append(measured)
        saved.append(measured)


def serve_by_turns(company: Sequence[Trial], allowance: Allowance, load: str) -> None:
    """Adds a round to each."""
    watch, saved = Watch(), list[Round]()
    with ExitStack() as closing:
        seats = [_Seat(trial, closing) for trial in company]
        started = time.monotonic()
        say(f"Serving {load} ...")
        _in_turn(seats, _Seat.load)
        _measure(seats, allowance, started)
        while draining := [seat for seat in seats if not seat.is_drained and not seat.trial.has_ended]:
            _in_turn(draining, _Seat.drain)
        _in_turn(seats, functools.partial(_Seat.save, saved=saved))
    conditions = watch.conditions()
    for measured in saved:
        measured.conditions = conditions


def _measure(seats: Sequence[_Seat], allowance: Allowance, started: float) -> None:
    """At one load, all make the same requests in a time slice, and for users also the same passes."""
    loads: dict[int | None, list[_Seat]] = {}
    for seat in seats:
        loads.setdefault(seat.setup.users, []).append(seat)
    line = StatusLine()
    while True:
        cycle, spent, counts = next(_cycle_numbers), time.monotonic() - started, dict[_Seat, int]()
        for alike in loads.values():
            if alive := [seat for seat in alike if not seat.trial.has_ended]:
                counts |= dict.fromkeys(alive, _next_count(alive, allowance, spent))
        if not any(counts.values()):
            return
        for seat in random.sample(list(counts), len(counts)):
            if counts[seat]:
                _in_turn([seat], functools.partial(_Seat.time_slice, count=counts[seat], cycle=cycle))
        line.show(lambda: f"{max(seat.requests for seat in seats)} requests so far", 1)


def _next_count(alike: Sequence[_Seat], allowance: Allowance, spent: float) -> int:
    """0 when they have enough. That is after whole waves of users, which have their due share of prompts."""
    setup, done = alike[0].setup, min(seat.requests for seat in alike)
    wave, seconds = setup.users or 1, min(seat.seconds for seat in alike)
    if setup.requests:
        goal = setup.requests
    elif spent > allowance.most:
        goal = _FEWEST_REQUESTS
    else:
        goal = REQUESTS_FOR_P99 if spent < allowance.wished and not _is_decided(alike) else _LEAST_REQUESTS
        goal = max(goal, done + wave if seconds < allowance.least else 0)
    goal = math.ceil(goal / wave) * wave
    if done >= goal and not all(seat.has_throughput for seat in alike):
        return 1 + done // _LEAST_SLICES
    if done >= goal and done // wave > alike[0].requests_before // wave:
        return 0
    fitting = math.ceil(_SLICE_SECONDS * done / seconds) if done else 1
    return min(fitting, goal - done if done < goal else wave - done % wave, max(1, goal // _LEAST_SLICES))


def _is_decided(alike: Sequence[_Seat]) -> bool:
    """A search spends its time near the capacity, and not on the way up."""
    return all(
        seat.trial.result.case.users == AUTO_USERS
        and all(load.strain <= 1 for load in loads_of(seat.trial.result))
        for seat in alike
    )


def _in_turn(seats: Sequence[_Seat], work: Callable[[_Seat], None]) -> None:
    """A failure ends that case, and the others go on."""
    for seat in random.sample(list(seats), len(seats)):
        if not seat.trial.has_ended:
            with seat.trial.working():
                work(seat)
