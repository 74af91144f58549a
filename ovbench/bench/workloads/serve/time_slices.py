"""One round of a load: how many requests a time slice has, and when there are enough."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovbench.bench.timing.loaded import Loaded, Slice, running
from ovbench.engines.serving.plan import LoadPlan
from ovbench.engines.sessions import Call, Timed
from ovbench.results.serving import REQUESTS_FOR_P99

LEAST_REQUESTS = 16
_FEWEST_REQUESTS = 4  # When the time budget is spent.
_SLICE_SECONDS = 0.25
_LEAST_SLICES = 8


@dataclass(frozen=True)
class Allowance:
    """For the cases that take turns. The last three are in seconds."""

    requests: int | None  # As --requests fixes them.
    ends_at_verdict: bool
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
    while draining := [loaded for loaded in running(company) if not _is_over(loaded, allowance)]:
        yield dict.fromkeys(draining, Slice("drain", Call.DRAIN, 0))


def _is_over(loaded: Loaded, allowance: Allowance) -> bool:
    _, asked, timed = loaded.turns[-1]
    load = loaded.trial.setup.load
    # Where all requests are alike, the second half of a wave tells nothing new.
    has_told = load.is_regular and timed.answered >= max(_FEWEST_REQUESTS, load.wave // 2)
    is_decided = allowance.ends_at_verdict and (has_told or timed.keeps_slo is False)
    return is_decided or (asked.call is Call.DRAIN and timed.is_settled)


def _next_count(
    alike: Sequence[Loaded], allowance: Allowance, spent: float, done: int, seconds: float
) -> int:
    """0 when they have enough. That is after whole waves of users, which have their due share of prompts."""
    load, last = alike[0].trial.setup.load, [turn.timed for loaded in alike for turn in loaded.turns[-1:]]
    wave, goal = load.wave, allowance.requests or _goal(load, last, allowance, spent)
    if (
        not (allowance.requests or allowance.ends_at_verdict)
        and seconds < allowance.least
        and spent < allowance.most
    ):
        goal = max(goal, done + wave)
    goal = math.ceil(goal / wave) * wave
    if done >= goal and not all(timed.is_settled for timed in last):
        return 1 + done // _LEAST_SLICES
    if done >= goal and done // wave > (done - last[0].requests) // wave:
        return 0
    if alike[0].trial.setup.is_remote:
        return _burst(goal, done, wave, is_alone=len(alike) == 1 and bool(allowance.requests))
    fitting = math.ceil(_SLICE_SECONDS * done / seconds) if done else 1
    return min(fitting, goal - done if done < goal else wave - done % wave, max(1, goal // _LEAST_SLICES))


def _goal(load: LoadPlan, last: Sequence[Timed], allowance: Allowance, spent: float) -> int:
    verdicts = {timed.keeps_slo for timed in last} or {None}
    if spent > allowance.most or (allowance.ends_at_verdict and (load.is_regular or verdicts == {False})):
        return _FEWEST_REQUESTS
    is_decided = allowance.ends_at_verdict and (None not in verdicts or load.users == 1)
    return REQUESTS_FOR_P99 if spent < allowance.wished and not is_decided else LEAST_REQUESTS


def _burst(goal: int, done: int, wave: int, *, is_alone: bool) -> int:
    """Each has a warm-up and a drain of its own, so they are few. Two make an interval."""
    count = goal if is_alone else 2 * done or max(_FEWEST_REQUESTS, min(LEAST_REQUESTS, goal // 2))
    return math.ceil(max(1, min(count, goal - done)) / wave) * wave
