"""Which count of users to try next, on the way to the most that keep the SLO."""

import bisect
import math
import statistics
from collections.abc import Sequence

from ovbench.results.capacity import bracket, capacity_step
from ovbench.results.serving import Load

_FURTHER_SEQUENCE = 0.2  # What it adds to a pass, over one sequence's time. That is usual on a CPU.
_MOST_GROWTH = 4  # From one load to the next, after the first guess.


def next_users(loads: Sequence[Load], most: int, pass_tokens: int, think_time: float | None) -> int | None:
    """One user, and then what that predicts, corrected by the nearest load. None once it is known."""
    kept, broken = bracket(loads)
    if not kept:
        return None if broken else 1
    fewest, too_many = kept.users or 1, (broken.users or 1) if broken else most + 1
    gap, step = too_many - fewest, capacity_step(fewest, think_time)
    if gap <= (step if broken else 1):
        return None

    def predicted(users: int) -> float:
        return _predicted_strain(loads[0], users, pass_tokens, think_time or 0)

    measured = (load for load in (kept, broken) if load and 0 < load.strain < math.inf)
    nearest = min(measured, key=lambda load: abs(math.log(load.strain)), default=None)
    allowed = predicted(nearest.users or 1) / nearest.strain if nearest else 1
    guess = bisect.bisect(range(1, too_many), allowed, key=predicted)
    if broken and broken.strain == math.inf:  # Requests that fail say nothing of how far it is.
        guess = min(guess, fewest + gap // 2)
    elif fewest > 1:
        guess = min(guess, _MOST_GROWTH * fewest)
    # Where the prediction keeps missing, the steps grow.
    least = step << max(0, len(loads) - 3)
    if not broken:
        return min(most, max(guess, fewest + least))
    least = min(least, gap // 2)
    return min(max(guess, fewest + least), too_many - least)


def _predicted_strain(alone: Load, users: int, pass_tokens: int, think_time: float) -> float:
    """A pass reads the weights once for all. The prompts, and the rest of a pass, add up."""
    assert alone.slo
    requests, token = alone.finished, alone.percentile("tpot_ms", 50) or 0
    prompt = statistics.fmean(request.ttft_ms or 0 for request in requests)
    tokens = max(1, statistics.fmean(request.tokens for request in requests))
    work = prompt + _FURTHER_SEQUENCE * token * tokens  # That one request takes from the others.
    slowest_prompt = alone.percentile("ttft_ms", 99) or 0
    if think_time:
        busy = min(0.999, (users - 1) * work / (1000 * think_time + prompt + tokens * token))
        others = min(users - 1, math.log(100) / 2 / -math.log(busy)) if busy else 0  # Ahead of it, at p99.
        return alone.slo.strain(slowest_prompt + others * prompt, token + others * work / tokens)
    passes = max(1, statistics.fmean(request.prompt_tokens for request in requests) / pass_tokens)
    cycle = users * work + (1 - _FURTHER_SEQUENCE) * token * tokens
    # Once every pass is full of prompts, further users only lengthen the queue.
    later = min((cycle - prompt) / tokens, token + work / passes)
    return alone.slo.strain(max(slowest_prompt, cycle - tokens * later), later)
