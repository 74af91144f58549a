"""How the rows of `serve` read: their columns, and their finding."""

import math
from collections.abc import Sequence

from ovbench.reporting.columns import (
    Cell,
    cells,
    label,
    model_name,
    quality_cost,
    setting_of,
    short_speedup,
    shown,
    times,
)
from ovbench.results.capacity import capacity_step
from ovbench.results.fields import Row, known
from ovbench.results.serving import REQUESTS_FOR_P99
from ovbench.results.slo import Slo
from ovbench.system.console import counted, number


def _latency(name: str) -> Cell:
    def cell(row: Row) -> str | None:
        if row.get(f"{name}_ms") is None:
            return None
        if row.get(f"{name}_p99_ms") is None:
            return number(row.get(f"{name}_ms"))
        mark = "~" * (known(row.requests) - known(row.failed_requests) < REQUESTS_FOR_P99)
        return f"{number(row.get(f'{name}_ms'))} / {mark}{number(row.get(f'{name}_p99_ms'))}"

    return cell


def _slo(row: Row) -> str | None:
    if row.slo_met is None:
        return None
    if is_at_capacity(row) and row.slo_met and most_users(row) == row.capacity:
        return "capacity"
    return "kept" if row.slo_met else "broken"


LOAD: dict[str, Cell] = {
    "users": lambda row: f"{row.rate:g}/s" if row.rate else shown("users")(row) or "no limit",
}
SERVING: dict[str, Cell] = {
    **cells("tokens_per_s"),
    "speed-up": short_speedup,
    "TTFT ms": _latency("ttft"),
    "TPOT ms": _latency("tpot"),
    "SLO": _slo,
    "failed": lambda row: f"{row.failed_requests:,}" if row.failed_requests else None,
    "short": lambda row: f"{row.short_requests:,}" if row.short_requests else None,
    **cells("cost_per_million_tokens", "goodput", "peak_rss_mb"),
}
FLEET: dict[str, Cell] = {
    "machines": lambda row: _machines(row) if row.machines else None,
    "cost a month": lambda row: None if row.cost_per_month is None else number(row.cost_per_month),
}


def _machines(row: Row, noun: str = "") -> str:
    count = counted(known(row.machines), noun) if noun else f"{row.machines:,}"
    if row.machines_low is None:
        return f"at most {count}"
    return count + f" ({row.machines_low:,} to {row.machines_high:,})" * (
        row.machines_low != row.machines_high
    )


def fleet_sentence(row: Row) -> str:
    if not row.machines:
        return ""
    cost = (
        ""
        if row.cost_per_month is None
        else f", at a cost of {number(row.cost_per_month)} a month, in the currency of --price"
    )
    return (
        f"{counted(known(row.target_users), 'user')} with pauses of {row.think_time:g} s "
        f"need{'s' * (row.target_users == 1)} {_machines(row, 'machine')} like this one{cost}."
    )


def is_at_capacity(row: Row) -> bool:
    """The one row that stands for a search. With a capacity of 0, that of one user."""
    return row.capacity is not None and row.users == max(1, row.capacity)


def by_capacity(rows: Sequence[Row]) -> list[Row]:
    return sorted(
        filter(is_at_capacity, rows), key=lambda row: (-known(row.capacity), -known(row.tokens_per_s))
    )


def most_users(row: Row) -> float:
    """More than its capacity, where the search ended before that was settled."""
    kept, broken = known(row.capacity), row.capacity_broken_at or math.inf
    return float(kept if broken - kept <= capacity_step(kept, row.think_time) else broken - 1)


def capacity_range(row: Row) -> str:
    kept, most = known(row.capacity), most_users(row)
    return f"{kept:,} to {most:,.0f}" if kept < most < math.inf else "at least " * (kept < most) + f"{kept:,}"


def capacity_of(row: Row) -> str:
    users = capacity_range(row)
    return f"{users} user{'s' * (users.split()[-1] != '1')}"


def serving_finding(rows: Sequence[Row]) -> str | None:
    served = [row for row in rows if row.phase == "serve" and row.tokens_per_s is not None]
    sound = [row for row in served if not row.degraded] or served
    if searches := by_capacity(sound):
        return _of_search(searches[0], served)
    if not served:
        return None
    keeping = [row for row in sound if row.slo_met is not False]
    # Where requests come at a rate, it sets the throughput.
    best = max(
        keeping or sound,
        key=lambda row: (
            row.rate or 0,
            row.users or 0 if row.slo_met else 0,
            (row.speedup or 0) if row.rate else row.tokens_per_s,
        ),
    )
    load = f"with {counted(best.users, 'user')}" if best.users else "with no limit on the load"
    load = f"at {best.rate:g} requests a second" if best.rate else load
    gain = f", {times(best)} as fast as {best.baseline}" if best.verdict == "faster" else ""
    slo = ""
    if best.slo:
        words = Slo.parse(best.slo).in_words
        slo = (
            f" That is the highest tried load that keeps the SLO of {words}."
            if keeping
            else f" No load keeps the SLO of {words}."
        )
    return (
        f"On {model_name(best)}{setting_of(best)}, {load}, {label(best)} serves "
        f"{number(known(best.tokens_per_s))} tokens a second{gain}{quality_cost(best) if gain else ''}.{slo}"
    )


def _of_search(best: Row, served: Sequence[Row]) -> str:
    slo = Slo.parse(known(best.slo)).in_words
    if not best.capacity:
        return f"On {model_name(best)}, no variant keeps the SLO of {slo}, even for one user."
    same = ("model", "run", "slo", "context", "new_tokens", "threads", "think_time")
    alike = [row for row in by_capacity(served) if all(row.get(key) == best.get(key) for key in same)]
    baseline = next((row for row in alike if row.baseline == label(row) != label(best)), None)
    against = (
        f", against {capacity_of(baseline)} for {label(baseline)}{quality_cost(best)}" if baseline else ""
    )
    return (
        f"On {model_name(best)}{setting_of(best)}, {label(best)} serves {capacity_of(best)} at "
        f"{number(known(best.tokens_per_s))} tokens a second{against}. The SLO is {slo}. "
        f"{fleet_sentence(best)}"
    ).rstrip()
