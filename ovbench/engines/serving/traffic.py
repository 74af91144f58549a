"""Sends requests to a batching server, and times their tokens.

Its clock runs only while the server works. So a load can rest between its time slices, with requests in
flight, while other variants take their turns. The wait for a next arrival is skipped, and still counted.
"""

import heapq
import itertools
import math
import random
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ovbench.results.schema import Served, ServedRequest, TimeSlice

_MOST_IN_FLIGHT = 2048  # Later arrivals wait here, as they would in the server, and their time runs.
_ENDED_IN_WINDOW = 4
_HISTORIES_AT_ONCE = 8
_FEW_TOKENS = 4  # That warm a server.
_SEED = 0


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    text: str = ""


class Ask(NamedTuple):
    prompt: Any  # Tokens, or what else its server takes.
    new_tokens: int
    follow_up: Callable[[Answer | None], "Ask"] | None = None  # The next turn. None means the file's answer.
    history: Any = None  # The part of the prompt that the earlier turns have left in a cache.


class Event(NamedTuple):
    request: int
    tokens: Sequence[int]  # The new ones. A server that streams text counts them only at the end.
    has_ended: bool = False
    failure: str | None = None
    text: str = ""
    prompt_tokens: int | None = None  # Where only the server knows.
    has_begun: bool = False


class Server(Protocol):
    def add(self, request: int, ask: Ask) -> None: ...

    def step(self) -> list[Event]:
        """One pass of the model, and an event for each request that got a token or ended."""

    def cancel_all(self) -> None: ...


class Crowd(NamedTuple):
    """Either there are `users`, or requests come at their `arrivals`, in seconds."""

    users: int | None
    arrivals: Iterator[float] | None = None
    think_time: float | None = None  # A user's mean pause. Without it, the next request follows at once.


@dataclass
class _Flight:
    due: float
    ask: Ask
    time_slice: int | None  # In which it was due. None in the warm-up and the drain.
    answer: Answer = field(default_factory=Answer)
    first: float | None = None
    preempted: bool = False

    def ended(self, now: float, event: Event, ends: Collection[int]) -> ServedRequest:
        assert self.time_slice is not None
        first, tokens = now if self.first is None else self.first, len(self.answer.tokens)
        times = {"ttft_ms": 1000 * (first - self.due), "total_ms": 1000 * (now - self.due)}
        return ServedRequest(
            time_slice=self.time_slice,
            prompt_tokens=len(self.ask.prompt) if event.prompt_tokens is None else event.prompt_tokens,
            tokens=tokens,
            is_short=not event.failure and tokens < self.ask.new_tokens and not ends,
            preempted=self.preempted,
            failure=event.failure,
            **({} if event.failure else times),
        )


def poisson_arrivals(rate: float) -> Iterator[float]:
    gaps = random.Random(_SEED)
    return itertools.accumulate(gaps.expovariate(rate) for _ in itertools.count())


class Traffic:
    pass_tokens: int | None = None  # The most of one pass, for a server whose passes are driven from here.
    ends: Collection[int] = ()  # The tokens that end an answer, where the model may end it.

    def __init__(
        self,
        server: Server,
        ask: Callable[[int], Ask],  # The first turn of each conversation, by its number.
        crowd: Crowd,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self._server, self._crowd, self._clock = server, crowd, clock
        self._random = random.Random(f"{_SEED} {crowd.users}")  # Or a whole search would share its luck.
        self._conversations, self._order = map(ask, itertools.count()), itertools.count()
        self._now, self._sent, self._tokens, self._last_arrival = 0.0, 0, 0, 0.0
        self._due: list[tuple[float, int, Ask]] = []  # A heap.
        self._flights: dict[int, _Flight] = {}
        self._time_slice: int | None = None
        self._last_counted = math.inf  # The number of the last arrival that belongs to this time slice.
        self._time_slices: list[TimeSlice] = []
        self._ended: list[ServedRequest] = []
        self._backlog, self._decoded = (
            0,
            list[int](),
        )  # The second has the tokens of each pass of each request.

    @property
    def _is_always_in_flight(self) -> bool:
        return bool(self._crowd.users) and self._crowd.think_time is None

    def warm(self, arrivals: int = 0) -> None:
        """To the state of a server that has long had this load."""
        if self._is_always_in_flight:
            self._spread_users()
            return
        if not self._due and self._crowd.users:
            self._seat_people(self._crowd.users)
        elif not self._due:
            self._run_uncounted([next(self._conversations)])  # The first request is slow.
            self._await_arrival(self._now)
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
        has_throughput = self._is_always_in_flight or len(self._ended) >= _ENDED_IN_WINDOW
        return self._sent - before[2], self._clock() - began, has_throughput

    def drain(self, seconds: float = math.inf) -> bool:
        """Whether every counted request has ended. The load goes on, or the last ones would have it easy."""
        deadline, self._last_counted = self._clock() + seconds, math.inf
        self._run(lambda: not self._unanswered() or self._clock() >= deadline)
        return not self._unanswered()

    def rest(self) -> None:
        """Lets all in flight end, while the time stands still. `warm` takes the load up again."""
        now, self._mark = self._now, self._clock()
        while self._flights:
            ended, self._now = self._step(), now
            for following in () if self._is_always_in_flight else ended:
                self._go_on(following)

    def served(self) -> Served:
        return Served(
            users=self._crowd.users,
            has_pauses=bool(self._crowd.think_time),
            time_slices=self._time_slices,
            requests=self._ended,
            unanswered=self._unanswered(),
            backlog=self._backlog,
            tokens_per_pass=statistics.fmean(self._decoded) if self._decoded else None,
        )

    def _events(self, _seconds_to_next_arrival: float) -> list[Event]:
        return self._server.step()

    def _unanswered(self) -> int:
        return sum(flight.time_slice is not None for flight in self._flights.values())

    def _spread_users(self) -> None:
        """Their prompts take turns. Where that spreads them too little, the first get shorter answers."""
        users, first = self._crowd.users or 1, range(self._sent, self._sent + (self._crowd.users or 1))
        for user, ask in enumerate(itertools.islice(self._conversations, users)):
            passes = len(ask.prompt) / self.pass_tokens if self.pass_tokens else 0
            lead = (users - 1 - user) * max(0, ask.new_tokens / users - passes)
            length = math.ceil(ask.new_tokens - lead) if users > 1 else min(ask.new_tokens, _FEW_TOKENS)
            self._send(self._now, Ask(ask.prompt, length))

        def is_under_way(request: int) -> bool:
            return request not in self._flights or bool(self._flights[request].answer.tokens)

        self._run(lambda: all(map(is_under_way, first)))
        self._run_until_sent(1)  # A time slice goes from one request to another.

    def _seat_people(self, people: int) -> None:
        """Each is at some turn of a conversation, whose earlier turns the server has seen."""
        turns: list[Ask] = []
        for ask in itertools.islice(self._conversations, 4 * people):
            turns.append(ask)
            while follow_up := turns[-1].follow_up:
                turns.append(follow_up(None))
        asks = self._random.sample(turns, people)
        self._run_uncounted([Ask(next(self._conversations).prompt, 2)])  # It brings the system prompt.
        histories = [Ask(ask.history, 1) for ask in asks if ask.history is not None]
        for start in range(0, len(histories), _HISTORIES_AT_ONCE):
            self._run_uncounted(histories[start : start + _HISTORIES_AT_ONCE])
        for ask in asks:
            self._go_on(ask)

    def _run_uncounted(self, asks: Sequence[Ask]) -> None:
        self._mark = self._clock()
        for ask in asks:
            self._send(self._now, ask)
        while self._flights:
            self._step()

    def _run_until_sent(self, count: int) -> None:
        goal = self._last_counted = self._sent + count
        self._run(lambda: self._sent >= goal)

    def _run(self, is_done: Callable[[], bool]) -> None:
        self._mark = self._clock()
        self._admit()
        while not is_done():
            if self._flights:
                for following in self._step(self._due[0][0] - self._now if self._can_admit() else math.inf):
                    self._go_on(following)
            else:
                self._now = max(self._now, self._due[0][0])
            self._admit()

    def _can_admit(self) -> bool:
        return bool(self._due) and self._sent < self._last_counted and len(self._flights) < _MOST_IN_FLIGHT

    def _admit(self) -> None:
        while self._can_admit() and self._due[0][0] <= self._now:
            due, _, ask = heapq.heappop(self._due)
            self._send(due, ask)
            if self._crowd.arrivals:
                self._await_arrival(due)

    def _await_arrival(self, after: float) -> None:
        assert self._crowd.arrivals
        earlier, self._last_arrival = self._last_arrival, next(self._crowd.arrivals)
        due = after + self._last_arrival - earlier
        heapq.heappush(self._due, (due, next(self._order), next(self._conversations)))

    def _go_on(self, following: Ask | None) -> None:
        """A user who has got an answer."""
        if self._is_always_in_flight:
            self._send(self._now, next(self._conversations))
        elif self._crowd.think_time is not None:
            due = self._now + self._crowd.think_time * self._random.expovariate(1)
            heapq.heappush(self._due, (due, next(self._order), following or next(self._conversations)))

    def _send(self, due: float, ask: Ask) -> None:
        self._flights[self._sent] = _Flight(due, ask, self._time_slice)
        self._server.add(self._sent, ask)
        self._sent += 1

    def _step(self, seconds_to_next_arrival: float = math.inf) -> list[Ask | None]:
        """For each request that has ended, the next turn of its conversation."""
        events, mark = self._events(seconds_to_next_arrival), self._clock()
        self._now, self._mark = self._now + mark - self._mark, mark
        served = {event.request for event in events}
        for request, flight in self._flights.items() if self.pass_tokens else ():
            # Decoding always goes first, so only a full cache makes it wait.
            flight.preempted |= bool(flight.answer.tokens) and request not in served
        for event in events:
            flight = self._flights[event.request]
            if self.ends and flight.answer.tokens and flight.time_slice is not None:
                self._decoded.append(len(event.tokens))
            flight.answer.tokens += event.tokens
            flight.answer.text += event.text
            self._tokens += len(event.tokens)
            if (event.tokens or event.has_begun) and flight.first is None:
                flight.first = self._now
        return [self._end(event) for event in events if event.has_ended]

    def _end(self, event: Event) -> Ask | None:
        flight = self._flights.pop(event.request)
        if flight.time_slice is not None:
            self._ended.append(flight.ended(self._now, event, self.ends))
        follow_up = flight.ask.follow_up
        return follow_up(flight.answer) if follow_up and not event.failure else None
