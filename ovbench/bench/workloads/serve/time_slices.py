"""One round of a load: how many requests a time slice has, and when there are enough."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.bench.timing.loaded import Loaded, Slice, running
from ovbench.engines.sessions import Call
from ovbench.results.schema import AUTO_USERS
from ovbench.results.serving import REQUESTS_FOR_P99, loads_of

LEAST_REQUESTS = 16
_FEWEST_REQUESTS = 4  # When the time budget is spent.
_SLICE_SECONDS = 0.25
_LEAST_SLICES = 8


@dataclass(frozen=True)
class Allowance:
    """For the cases that take turns. All but `requests` are in seconds."""

    requests: int | None  # As --requests fixes them.
    least: float  # Of each one's work.
    wished: float  # To get enough requests for a p99.
    most: float


def serve_by_turns(company: Sequence[Loaded], allowance: Allowance) -> Iterator[dict[Loaded, Slice]]:
    """At one load, all make the same requests in a time slice, and for users also the same passes."""
    loads: dict[int | None, list[Loaded]] = defaultdict(list)
    for loaded in company:
        loads[loaded.trial.setup.load.users].append(loaded)
    requests, seconds = Counter[Loaded](), defaultdict[Loaded, float](float)
    while True:
        spent, slices = time.monotonic() - company[0].started, dict[Loaded, Slice]()
        for alike in filter(None, map(running, loads.values())):
            done, taken = min(requests[loaded] for loaded in alike), min(seconds[loaded] for loaded in alike)
            if count := _next_count(alike, allowance, spent, done, taken):
                slices |= dict.fromkeys(alike, Slice("serve", Call.REQUEST, count))
        if not slices:
            break
        yield slices
        for loaded in running(slices):
            requests[loaded] += loaded.turns[-1].timed.requests
            seconds[loaded] += loaded.turns[-1].timed.seconds
    draining = running(company)
    while draining:
        yield dict.fromkeys(draining, Slice("drain", Call.DRAIN, 0))
        draining = [loaded for loaded in running(draining) if not loaded.turns[-1].timed.is_settled]


def _next_count(
    alike: Sequence[Loaded], allowance: Allowance, spent: float, done: int, seconds: float
) -> int:
    """0 when they have enough. That is after whole waves of users, which have their due share of prompts."""
    wave = alike[0].trial.setup.load.users or 1
    if allowance.requests:
        goal = allowance.requests
    elif spent > allowance.most:
        goal = _FEWEST_REQUESTS
    else:
        goal = REQUESTS_FOR_P99 if spent < allowance.wished and not _is_decided(alike) else LEAST_REQUESTS
        goal = max(goal, done + wave if seconds < allowance.least else 0)
    goal = math.ceil(goal / wave) * wave
    if done >= goal and not all(loaded.turns[-1].timed.is_settled for loaded in alike):
        return 1 + done // _LEAST_SLICES
    if done >= goal and done // wave > (done - alike[0].turns[-1].timed.requests) // wave:
        return 0
    fitting = math.ceil(_SLICE_SECONDS * done / seconds) if done else 1
    return min(fitting, goal - done if done < goal else wave - done % wave, max(1, goal // _LEAST_SLICES))


def _is_decided(alike: Sequence[Loaded]) -> bool:
    """A search spends its time near the capacity, and not on the way up."""
    results = [loaded.trial.result for loaded in alike]
    return all(
        result.case.work.users == AUTO_USERS and all(load.strain <= 1 for load in loads_of(result))
        for result in results
    )
