"""What `recommend` can seek the best of."""

from collections.abc import Callable
from dataclasses import dataclass

from ovbench.reporting.serving import capacity_of, is_at_capacity, most_users
from ovbench.reporting.terms import form_of
from ovbench.results.fields import Row, known
from ovbench.results.speedups import NOT_RESOLVED, SAME, SAME_WITHIN
from ovbench.results.statistics import Ratio
from ovbench.system.console import format_bytes, number

_SAME_MEMORY = 1.03
_SAME_CAPACITY = 1.1


@dataclass(frozen=True)
class Objective:
    workload: str
    is_judged: Callable[[Row], bool]  # One row of each variant is.
    cost: Callable[[Row], tuple[float, ...]]  # The least is the best.
    # Whether the first, which is worse, may as well be the better.
    is_close: Callable[[Row, Row, Ratio | None], bool]
    claim: str
    verb: str  # Before its figure.
    axis: tuple[str, str]  # The row key that a plot shows, and its title.
    figure: Callable[[Row], str]
    gain: Callable[[Row, Row], str]  # Over the baseline's row. It ends the sentence.
    estimated_costs: Callable[[Row], tuple[float, ...]]  # A planned row is worse when all of them are higher.


def is_as_fast(slower: Row, faster: Row, lead: Ratio | None) -> bool:
    """As far as can be told. Without intervals, only the figures can tell.

    `lead` is from the two's own turns. Their gains over the baseline would hold its noise too.
    """
    if known(slower.latency_ms) <= (1 + SAME_WITHIN) * known(faster.latency_ms):
        return True
    if lead and lead.low is not None:
        return lead.low <= 1
    high, low = slower.speedup_high, faster.speedup_low
    return high is not None and low is not None and high >= low


def _named(baseline: Row) -> str:
    return f"the {form_of(baseline)} model ({baseline.variant})"


def _speed_gain(row: Row, baseline: Row) -> str:
    if row.speedup is None:
        return "."
    if row.verdict == SAME:
        return f", the same as {_named(baseline)}."
    if row.speedup_low is None or row.verdict == NOT_RESOLVED:
        return f". The timings cannot tell whether that is faster or slower than {_named(baseline)}."
    return f", {row.speedup:.2f} times as fast as {_named(baseline)}."


def _of_speed(
    phase: str, claim: str, verb: str, axis: tuple[str, str], figure: Callable[[Row], str]
) -> Objective:
    return Objective(
        "generate",
        lambda row: row.phase == phase,
        lambda row: (known(row.latency_ms),),
        is_as_fast,
        claim,
        verb,
        axis,
        figure,
        _speed_gain,
        lambda row: (_estimated_ms(row)[phase],),
    )


def _estimated_ms(row: Row) -> dict[str, float]:
    return {"prefill": known(row.estimated_ttft_ms), "decode": 1000 / known(row.estimated_tokens_per_s)}


def memory_of(row: Row) -> str:
    return format_bytes(1e6 * known(row.peak_rss_mb))


OBJECTIVES = {
    "decode": _of_speed(
        "decode",
        "is the fastest",
        "writes",
        ("tokens_per_s", "tokens a second (more is better)"),
        lambda row: f"{number(known(row.tokens_per_s))} tokens a second",
    ),
    "prefill": _of_speed(
        "prefill",
        "reads a prompt fastest",
        "reads",
        ("latency_ms", "ms to read the prompt (less is better)"),
        lambda row: f"a prompt of {row.context:,} tokens in {number(known(row.latency_ms))} ms",
    ),
    "capacity": Objective(
        "serve",
        is_at_capacity,
        lambda row: (-known(row.capacity), -known(row.tokens_per_s)),
        lambda fewer, more, _: known(more.capacity) <= _SAME_CAPACITY * most_users(fewer),
        "serves the most users",
        "serves",
        ("capacity", "users on one machine (more is better)"),
        lambda row: f"{capacity_of(row)} at {number(known(row.tokens_per_s))} tokens a second",
        lambda _, baseline: f", against {capacity_of(baseline)} for {_named(baseline)}.",
        lambda row: tuple(_estimated_ms(row).values()),
    ),
    "memory": Objective(
        "generate",
        lambda row: row.phase == "decode" and bool(row.peak_rss_mb),
        lambda row: (known(row.peak_rss_mb),),
        lambda more, less, _: known(more.peak_rss_mb) <= _SAME_MEMORY * known(less.peak_rss_mb),
        "takes the least memory",
        "runs in",
        ("peak_rss_mb", "MB of memory (less is better)"),
        memory_of,
        lambda _, baseline: f", against {memory_of(baseline)} for {_named(baseline)}.",
        lambda row: (known(row.estimated_memory_mb),),
    ),
}
