"""Which count of users to try next, on the way to the most that keep the SLO."""

import bisect
import math
import statistics
from collections.abc import Sequence

from ovbench.results.capacity import bracket, capacity_step
from ovbench.results.serving import Load

_FURTHER_SEQUENCE = 0.2  # What it adds to a pass, over one sequence's time. That is usual on a CPU.
_MOST_GROWTH, _FEW_USERS, _FEW_PEOPLE = 4, 8, 32  # Far too many would take long to fail.


def next_users(loads: Sequence[Load], most: int, pass_tokens: int, think_time: float | None) -> int | None:
    """One user, and then what that predicts, and then between two loads. None once it is known."""
    kept, broken = bracket(loads)
    if not kept:
        return None if broken else 1
    fewest, too_many = kept.users or 1, (broken.users or 1) if broken else most + 1
    gap, step = too_many - fewest, capacity_step(fewest, think_time)
    if gap <= (step if broken else 1):
        return None

    def predicted(users: int) -> float:
        return _predicted_strain(loads[0], users, pass_tokens, think_time or 0)

    if broken:
        guess = fewest + math.floor(gap * _share_of_the_way(kept, broken, has_queues=bool(think_time)))
    else:
        # The prediction is scaled to what the last load showed.
        guess = bisect.bisect(range(1, too_many), predicted(fewest) / (kept.strain or 1e-9), key=predicted)
        guess = min(guess, _MOST_GROWTH * max(fewest, _FEW_PEOPLE if think_time else _FEW_USERS))
    # Where the prediction keeps missing, the steps grow.
    least = step << max(0, len(loads) - 3)
    if not broken:
        return min(most, max(guess, fewest + least))
    least = min(least, gap // 2)
    return min(max(guess, fewest + least), too_many - least)


def _share_of_the_way(kept: Load, broken: Load, *, has_queues: bool) -> float:
    """To where the first limit is reached. A queue of people grows by a factor, and not by a sum."""
    assert kept.slo
    scale, shares = math.log if has_queues else float, []
    for key, limit in kept.slo._asdict().items():
        low, high = (load.percentile(key, 99) for load in (kept, broken))
        if limit and low and high and high > limit:
            shares.append((scale(limit) - scale(low)) / (scale(high) - scale(low)))
    return min(shares, default=0.5)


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
