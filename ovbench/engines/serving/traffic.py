"""Sends requests to a batching server, and times their tokens.

Its clock runs only while the server works. So a load can rest between its time slices, with requests in
flight, while other variants take their turns. The wait for a next arrival is skipped, and still counted.
"""

import itertools
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from ovbench.results.schema import Served, ServedRequest, TimeSlice

_MOST_IN_FLIGHT = 2048  # Later arrivals wait here, as they would in the server, and their time runs.
_ENDED_IN_WINDOW = 4


class Ask(NamedTuple):
    prompt: Sequence[int] | np.ndarray
    new_tokens: int


class Event(NamedTuple):
    request: int
    tokens: Sequence[int]  # The new ones.
    has_ended: bool = False
    failure: str | None = None


class Server(Protocol):
    def add(self, request: int, ask: Ask) -> None: ...

    def step(self) -> list[Event]:
        """One pass of the model, and an event for each request that got a token or ended."""

    def cancel_all(self) -> None: ...


@dataclass
class _Flight:
    due: float
    ask: Ask
    time_slice: int | None  # In which it was due. None in the warm-up and the drain.
    tokens: int = 0
    first: float | None = None
    preempted: bool = False

    def ended(self, now: float, failure: str | None) -> ServedRequest:
        assert self.time_slice is not None
        if not failure and self.tokens != self.ask.new_tokens:
            failure = f"It got {self.tokens} of {self.ask.new_tokens} tokens."
        times = {}
        if self.first is not None and not failure:
            times = {"ttft_ms": 1000 * (self.first - self.due), "total_ms": 1000 * (now - self.due)}
        return ServedRequest(
            time_slice=self.time_slice,
            prompt_tokens=len(self.ask.prompt),
            tokens=self.tokens,
            preempted=self.preempted,
            failure=failure,
            **times,
        )


def poisson_arrivals(rate: float) -> Iterator[float]:
    gaps = random.Random(0)
    return itertools.accumulate(gaps.expovariate(rate) for _ in itertools.count())


class Traffic:
    """Either `users` requests are always in flight, or they come at their `arrivals`, in seconds."""

    def __init__(
        self,
        server: Server,
        ask: Callable[[int], Ask],
        users: int | None,
        arrivals: Iterator[float] | None = None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._server, self._ask, self._users, self._clock = server, ask, users, clock
        self._arrivals = arrivals or itertools.repeat(math.inf)
        self._now, self._next_due, self._sent, self._tokens = 0.0, math.inf, 0, 0
        self._flights: dict[int, _Flight] = {}
        self._time_slice: int | None = None
        self._last_counted = math.inf  # The number of the last arrival that belongs to this time slice.
        self._time_slices: list[TimeSlice] = []
        self._ended: list[ServedRequest] = []
        self._backlog = 0

    def warm(self, arrivals: int = 0) -> None:
        """Users begin with ever longer answers, which spreads them out as if they had long been there."""
        users, self._mark = self._users, self._clock()
        for user in range(users or 1):
            prompt, new_tokens = self._ask(user)
            self._send(self._now, Ask(prompt, math.ceil(new_tokens * (user + 1) / (users or 1))))
        self._run(lambda: all(request >= (users or 1) for request in self._flights))
        if not users:  # The first request, which is slow, has gone alone.
            self._now, self._next_due = 0.0, next(self._arrivals)
            self._run_until_sent(arrivals)

    def time_slice(self, count: int) -> tuple[int, float, bool]:
        """Until `count` more requests were due. Returns how many were, the seconds that it took, and
        whether that is enough for a throughput. At a high rate, many come before any is answered.
        """
        began, before = self._clock(), (self._now, self._tokens, self._sent, len(self._flights))
        self._time_slice = len(self._time_slices)
        self._run_until_sent(count)
        self._time_slice = None
        self._time_slices.append(
            TimeSlice(
                cycle=len(self._time_slices), seconds=self._now - before[0], tokens=self._tokens - before[1]
            )
        )
        self._backlog += len(self._flights) - before[3]
        has_throughput = bool(self._users) or len(self._ended) >= _ENDED_IN_WINDOW
        return self._sent - before[2], self._clock() - began, has_throughput

    def drain(self, seconds: float = math.inf) -> bool:
        """Whether every counted request has ended. The load goes on, or the last ones would have it easy."""

        def is_done() -> bool:
            return all(flight.time_slice is None for flight in self._flights.values())

        deadline, self._last_counted = self._clock() + seconds, math.inf
        self._run(lambda: is_done() or self._clock() >= deadline)
        return is_done()

    def served(self) -> Served:
        return Served(
            users=self._users, time_slices=self._time_slices, requests=self._ended, backlog=self._backlog
        )

    def _run_until_sent(self, count: int) -> None:
        goal = self._last_counted = self._sent + count
        self._run(lambda: self._sent >= goal)

    def _run(self, is_done: Callable[[], bool]) -> None:
        self._mark = self._clock()
        self._admit()
        while not is_done():
            if self._flights:
                self._step()
            else:
                self._now = max(self._now, self._next_due)
            self._admit()

    def _admit(self) -> None:
        while (
            self._next_due <= self._now
            and self._sent < self._last_counted
            and len(self._flights) < _MOST_IN_FLIGHT
        ):
            self._send(self._next_due, self._ask(self._sent))
            self._next_due = next(self._arrivals)

    def _send(self, due: float, ask: Ask) -> None:
        self._flights[self._sent] = _Flight(due, ask, self._time_slice)
        self._server.add(self._sent, ask)
        self._sent += 1

    def _step(self) -> None:
        events, mark = self._server.step(), self._clock()
        self._now, self._mark = self._now + mark - self._mark, mark
        served = {event.request for event in events}
        for request, flight in self._flights.items():
            # Decoding always goes first, so only a full cache makes it wait.
            flight.preempted |= bool(flight.tokens) and request not in served
        for event in events:
            flight = self._flights[event.request]
            flight.tokens += len(event.tokens)
            self._tokens += len(event.tokens)
            if event.tokens and flight.first is None:
                flight.first = self._now
            if event.has_ended:
                self._end(event)

    def _end(self, event: Event) -> None:
        flight = self._flights.pop(event.request)
        if flight.time_slice is not None:
            self._ended.append(flight.ended(self._now, event.failure))
        if self._users:
            self._send(self._now, self._ask(self._sent))
