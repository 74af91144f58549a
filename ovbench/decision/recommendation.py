"""The fastest variant within a quality budget, and the frontier of speed against quality."""

from collections.abc import Sequence
from dataclasses import dataclass

from ovbench.reporting import columns
from ovbench.reporting.columns import Section, label, shown, tabulate
from ovbench.reporting.selection import frontier
from ovbench.results.fields import Row
from ovbench.results.speedups import NOT_RESOLVED, SAME
from ovbench.system.console import number

_SPARSE = 0.3


@dataclass(frozen=True)
class Recommendation:
    rows: list[Row]  # Of decoding, the fastest first, with `on_frontier` and `recommended`.
    sentences: list[str]

    @property
    def found(self) -> bool:
        return any(row["recommended"] for row in self.rows)

    def section(self) -> Section:
        names = {"variant": columns.variant_name, "recipe": columns.recipe_mark, "kernel": shown("kernel")}
        figures: dict[str, columns.Cell] = {
            **columns.cells("tokens_per_s", "speedup", "weight_bytes"),
            "perplexity": shown("perplexity", lambda value: number(value, 4)),
            **columns.cells("perplexity_increase"),
            "frontier": lambda row: "best" if row["recommended"] else "yes" if row["on_frontier"] else None,
        }
        return tabulate("Decoding speed against quality", self.rows, names, figures)


def recommend(rows: Sequence[Row], budget: float) -> Recommendation:
    measured = [row for row in rows if row["phase"] == "decode" and row["perplexity"] is not None]
    ranked, best = sorted(measured, key=lambda row: row["latency_ms"]), frontier(measured)
    within = [row for row in ranked if row["degraded"] is False]
    marked = [row | {"on_frontier": row in best, "recommended": within[:1] == [row]} for row in ranked]
    if not within:
        return Recommendation(
            marked,
            [
                f"No variant is known to stay within {budget:.1%} of the source's perplexity.",
                *_too_close(ranked, budget),
            ],
        )
    winner = within[0]
    close = [label(row) for row in within[1:] if _overlap(row, winner)]
    is_settled = not close and (winner["speedup_low"] is not None or len(within) == 1)
    verb = "decodes fastest on this machine" if is_settled else "had the fastest median decoding"
    sentences = [
        f"Within {budget * 100:g}% of the source's perplexity, "
        f"{label(winner)} {verb}: {number(winner['tokens_per_s'])} tokens/s{_gain(winner)}, "
        f"at {winner['perplexity_increase']:+z.1%} perplexity."
    ]
    if close:
        sentences.append(
            f"Its lead over {', '.join(close)} is within the noise. --precision 3% may settle that."
        )
    sentences += _too_close(ranked[: ranked.index(winner) + 1], budget)
    return Recommendation(marked, sentences + _int4_against_sparse(ranked))


def _too_close(deciding: Sequence[Row], budget: float) -> list[str]:
    return [
        f"{label(row)} is too close to the budget to call: its perplexity is {low:+z.1%} to {high:+z.1%}. "
        "More --windows would tell."
        for row in deciding
        if (low := row["perplexity_increase_low"]) is not None
        and low <= budget < (high := row["perplexity_increase_high"])
    ]


def _gain(row: Row) -> str:
    if row["speedup"] in (None, 1):
        return ""
    if row["speedup_low"] is None:
        return f", which one round cannot tell from {row['baseline']}"
    if row["verdict"] in (SAME, NOT_RESOLVED):
        return f", which against {row['baseline']} is {row['verdict']}"
    return f", {columns.times(row)} as fast as {row['baseline']}"


def _overlap(slower: Row, faster: Row) -> bool:
    return (
        None not in (slower["speedup_high"], faster["speedup_low"])
        and slower["speedup_high"] >= faster["speedup_low"]
    )


def _int4_against_sparse(ranked: Sequence[Row]) -> list[str]:
    sparse = next((row for row in ranked if (row["sparsity"] or 0) >= _SPARSE), None)
    dense = (row for row in ranked if (row["sparsity"] or 0) < _SPARSE)
    int4 = next((row for row in dense if row["weight_bits"] and row["weight_bits"] < 6.5), None)
    if not sparse or not int4 or int4["perplexity"] >= sparse["perplexity"]:
        return []
    scores = f"perplexity {number(int4['perplexity'])} against {number(sparse['perplexity'])}"
    faster, slower = sorted((int4, sparse), key=lambda row: row["latency_ms"])
    if _overlap(slower, faster) or faster["speedup_low"] is None:
        return [
            f"Dense {label(int4)} beats the fastest sparse variant, {label(sparse)}, in quality: {scores}. "
            "Their speeds are within the noise."
        ]
    if faster is int4:
        return [
            f"Dense {label(int4)} beats the fastest sparse variant, {label(sparse)}, "
            f"in speed and in quality: {scores}."
        ]
    lead = int4["latency_ms"] / sparse["latency_ms"]
    return [
        f"{label(sparse)} decodes {lead:.2f} times as fast as dense {label(int4)}, "
        f"which is better in quality: {scores}."
    ]
