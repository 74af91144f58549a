"""Which count of users to try next, on the way to the most that keep the SLO."""

import math
from collections.abc import Sequence

from ovbench.results.serving import Load, bracket, capacity_step

_FAR_BELOW = 0.3  # Of the SLO.


def is_far_below(loads: Sequence[Load]) -> bool:
    """Whether twice the users surely keep the SLO. Latency grows about as they do."""
    kept, broken = bracket(loads)
    return bool(broken or not kept or kept.strain < _FAR_BELOW)


def next_users(loads: Sequence[Load], most: int, *, leaps: bool) -> int | None:
    """Powers of two, which all variants share, and then between the last two. None once it is known."""
    kept, broken = bracket(loads)
    if not kept:
        return None if broken else 1
    assert kept.users
    if not broken:
        return min(most, kept.users * (4 if leaps else 2)) if kept.users < most else None
    assert broken.users
    gap, step = broken.users - kept.users, capacity_step(kept.users)
    if gap <= step:
        return None
    share = (1 - kept.strain) / (broken.strain - kept.strain) if broken.strain < math.inf else 0.5
    # A queue makes latency leap, and a straight line would then creep up from below.
    nearest = max(step, gap // 4)
    return kept.users + min(max(math.floor(share * gap), nearest), gap - nearest)
