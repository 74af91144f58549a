"""What a case's loads say together: its capacity, and the machines that more users need."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ovbench.results.fields import Keys
from ovbench.results.schema import AUTO_USERS, Result
from ovbench.results.serving import Load, load_ratio, loads_of, remarks_on
from ovbench.results.speedups import ratio_keys
from ovbench.results.statistics import Ratio
from ovbench.system.console import number

_RESOLUTION = 20  # Closer than one user in so many, the machine's noise decides.
_RESOLUTION_WITH_PAUSES = 6  # There the chance of who asks when does.
# In simulated queues, a capacity from n requests is usually within a factor of exp(this / sqrt(n)).
_LUCK = 3.5


def bracket(loads: Sequence[Load]) -> tuple[Load | None, Load | None]:
    """The fewest users that broke the SLO come second, and the most below those first."""
    broken = next((load for load in loads if load.strain > 1), None)
    kept = loads[: loads.index(broken)] if broken else loads
    return (kept[-1] if kept else None), broken


def capacity_step(users: int, think_time: float | None) -> int:
    """A capacity is settled when so many more users break the SLO."""
    return max(1, users // (_RESOLUTION_WITH_PAUSES if think_time else _RESOLUTION))


def serving_keys(result: Result, reference: Result | None) -> Iterator[tuple[Load, Keys, list[str]]]:
    """For each load: the keys of its row, and its notes."""
    loads, work, of_search, findings = loads_of(result), result.case.work, {}, []
    if work.users == AUTO_USERS:
        kept, broken = bracket(loads)
        of_search = {"capacity": kept.users if kept else 0, "capacity_broken_at": broken and broken.users}
        of_search |= machines_for(work.target_users, loads) if work.target_users else {}
        findings = [_why_none(broken)] if broken and not kept else []
    theirs = {load.users: load for load in loads_of(reference)} if reference else {}
    for load in loads:
        row = {"phase": "serve", "users": load.users, "rounds": len(load.rounds)} | load.figures() | of_search
        if reference is result:
            row |= ratio_keys(Ratio(1.0, 1.0, 1.0), result, result, paired=True)
        elif reference and (other := theirs.get(load.users)):
            found = load_ratio(other, load, same_run=reference.run == result.run)
            row |= ratio_keys(found[0], result, reference, paired=found[1]) if found else {}
        yield load, row, [*findings, *remarks_on(load, work.rate)]


def machines_for(users: int, loads: Sequence[Load]) -> Keys:
    """The interval comes from where each end of the p99's own interval reaches the SLO."""
    kept, broken = bracket(loads)
    if not (kept and kept.users):
        return {}
    lows, highs = zip(*(load.strain_bounds() for load in loads), strict=True)
    counts, machines = [load.users or 0 for load in loads], math.ceil(users / kept.users)
    luck = math.exp(_LUCK / math.sqrt(len(kept.requests))) if kept.has_pauses else 1
    most = max(kept.users * luck, _crossing(counts, lows))
    fewest = min(kept.users / luck, _crossing(counts, highs))
    return {
        "machines": machines,
        "machines_low": max(1, math.ceil(users / most)) if broken or machines == 1 else None,
        "machines_high": math.ceil(users / max(1, fewest)),
    }


def _crossing(counts: Sequence[int], strains: Sequence[float]) -> int:
    """The most users before a line through these points passes 1. Beyond them, it is proportional."""
    points = [(0, 0.0), *zip(counts, strains, strict=True)]
    for (fewer, below), (more, above) in itertools.pairwise(points):
        if above == math.inf:
            return more - 1
        if above > 1:
            return math.floor(fewer + (more - fewer) * (1 - below) / (above - below))
    return math.floor(counts[-1] / max(strains[-1], 1e-6))


def _why_none(broken: Load) -> str:
    assert broken.slo
    times = [broken.percentile(key, 99) or 0 for key in broken.slo._fields]
    causes = [
        f"{what} took {number(taken)} ms at p99, and {limit:g} are allowed"
        for what, taken, limit in zip(("the first token", "a later token"), times, broken.slo, strict=True)
        if limit and taken > limit
    ]
    return f"Its capacity is 0, as one user breaks the SLO: {'; '.join(causes) or 'requests failed'}."
