"""One round of one phase: the cases that are loaded, and their turns."""

import functools
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ovbench.bench.conditions import Watch
from ovbench.bench.trial import Trial
from ovbench.bench.turns.room import Crowded, Room
from ovbench.bench.turns.seat import Seat
from ovbench.results.schema import Phase
from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.machine import usable_cpus
from ovbench.system.processes import checking
from ovbench.system.topology import last_level_cache_bytes

_TURN_MS = 10  # Shorter passes come several to a turn, so that waking up counts for little.
_LONGEST_TURN_MS = 200  # Of the slowest case, when it makes as many.
_USUAL_CACHE_BYTES = 128 << 20
_REFILL_BYTES_A_MS = 1e7
_cycle_numbers = itertools.count()


@dataclass(frozen=True)
class Share:
    """How long a company takes turns."""

    seconds: float  # Timed, for the average case.
    least_cycles: int
    wished_cycles: int = 0  # As far as `wish_seconds` allows.
    wish_seconds: float = 0


class Table:
    def __init__(self, phase: Phase, room: Room) -> None:
        self._phase, self._room = phase, room
        self._seats: dict[Trial, Seat] = {}  # Those that are loaded.
        self._served: list[Seat] = []
        self._started, self._watch = time.monotonic(), Watch()
        self._bandwidths: dict[object, float] = {}

    def seat(self, company: Sequence[Trial]) -> bool:
        """Loads these and no others. False when they turn out not to fit; the room then knows better."""
        for trial in self._seats.keys() - set(company):
            self._release(self._seats[trial])
        for probe in {trial.bandwidth_probe() for trial in company if self._phase == "decode"}:
            if probe and probe not in self._bandwidths:
                self._bandwidths[probe] = measure_bandwidth(*probe)
        new = [trial for trial in company if trial not in self._seats]
        random.shuffle(new)  # Where a process's memory lies can depend on who came first.
        # Loading uses one core. It is first done alone, to see what it takes of time and memory.
        is_roomy_prefill = self._phase == "prefill" and 4 * self._room.need(company) < self._room.size
        at_once = usable_cpus() if is_roomy_prefill or all(map(self._room.has_seen, new)) else 1
        return all(self._load(new[start : start + at_once]) for start in range(0, len(new), at_once))

    def take_turns(self, share: Share) -> Iterator[None]:
        """Yields after each turn. All make the same passes, so that a pair has caches of one length."""
        started, before = time.monotonic(), {seat: seat.timed_seconds for seat in self._seats.values()}
        # It tells how long a pass takes. Where one pass is a whole turn anyway, it counts.
        yield from self._cycle(0, 1)
        warming, count = self._turn_size()
        cycles, passes = self._count_cycle() if (warming, count) == (0, 1) else 0, 1
        while self._seats:
            seconds = statistics.fmean(seat.timed_seconds - before[seat] for seat in self._seats.values())
            length = max(seat.length for seat in self._seats.values())
            has_whole_generations = passes >= length and passes % length < warming + count
            may_go_on = (time.monotonic() - started) * (cycles + 1) < share.wish_seconds * cycles
            wanted = share.wished_cycles if may_go_on else share.least_cycles
            if (
                has_whole_generations
                and cycles >= max(wanted, share.least_cycles)
                and seconds >= share.seconds
            ):
                return
            yield from self._cycle(warming, count)
            cycles, passes = cycles + self._count_cycle(), passes + warming + count

    def write(self) -> None:
        for seat in self._seats.values():
            seat.write()

    def clear(self, *, orderly: bool) -> None:
        """Ends every process, and puts the samples into the results."""
        try:
            for seat in list(self._seats.values()) if orderly else ():
                self._release(seat)
        finally:
            for seat in self._served:
                seat.close()
            conditions, spent = self._watch.conditions(), time.monotonic() - self._started
            for seat in (seat for seat in self._served if not seat.trial.has_ended):
                seat.write(
                    spent, conditions=conditions, bandwidth=self._bandwidths.get(seat.trial.bandwidth_probe())
                )

    def _load(self, trials: Sequence[Trial]) -> bool:
        seats = [Seat(trial, self._phase) for trial in trials]
        self._served += seats
        for seat in seats:
            self._seats[seat.trial] = seat
            self._attempt(seat, seat.start)
        fitting = [self._wait_for(seat, alone=len(seats) == 1) for seat in seats if seat.trial in self._seats]
        return all(fitting)

    def _wait_for(self, seat: Seat, *, alone: bool) -> bool:
        trial, others = seat.trial, self._seats.keys() - {seat.trial}
        is_crowded = False

        def wait() -> None:
            nonlocal is_crowded
            try:
                with checking(self._room.require_reserve if others else lambda _: None):
                    self._room.saw(trial, seat.wait_until_loaded(alone=alone))
                seat.pause()
            except Crowded:
                self._room.saw_no_room_for(trial, others)
            is_crowded = not self._room.fits(self._seats)

        self._attempt(seat, wait)
        if is_crowded:
            self._seats.pop(trial).close()
        return not is_crowded

    def _count_cycle(self) -> int:
        number = next(_cycle_numbers)
        for seat in self._seats.values():
            seat.count_turn(number)
        return 1

    def _turn_size(self) -> tuple[int, int]:
        """Untimed passes that bring a small model back into the cache, and timed ones."""
        times = [seat.pass_ms for seat in self._seats.values()] or [_TURN_MS]
        count = max(1, min(math.ceil(_TURN_MS / min(times)), int(_LONGEST_TURN_MS / max(times))))
        warms = any(_gains_from_cache(seat) for seat in self._seats.values()) and len(self._seats) > 1
        return max(2, count // 4) * warms, count

    def _cycle(self, warming: int, count: int) -> Iterator[None]:
        for seat in random.sample(list(self._seats.values()), len(self._seats)):
            self._attempt(seat, functools.partial(seat.turn, warming, count))
            if len(self._seats) > 1 and seat.trial in self._seats:
                seat.pause()
            yield

    def _release(self, seat: Seat) -> None:
        self._attempt(seat, seat.take_last_report)
        self._seats.pop(seat.trial, None)
        seat.close()

    def _attempt(self, seat: Seat, work: Callable[[], None]) -> None:
        """A failure costs that case its seat, and the others go on."""
        with seat.trial.working():
            work()
        if seat.trial.has_ended:
            self._seats.pop(seat.trial).close()


def _gains_from_cache(seat: Seat) -> bool:
    weights = seat.trial.result.subject.weight_bytes or 0
    fits = 0 < weights <= 2 * (last_level_cache_bytes() or _USUAL_CACHE_BYTES)
    return fits and weights / _REFILL_BYTES_A_MS > seat.pass_ms / 200
