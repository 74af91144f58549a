"""The gate of the quality budgets. What it could not check does not pass."""

from collections.abc import Iterator, Sequence

from ovbench.reporting.columns import label
from ovbench.reporting.verdicts import deciding_check, why_not_within
from ovbench.results.budget import Budget
from ovbench.results.fields import Row


def not_within_budget(rows: Sequence[Row], budget: Budget) -> Iterator[str]:
    """A sentence for each variant that was timed or was to be scored, and is not shown to be within it."""
    variants: dict[tuple[object, ...], list[Row]] = {}
    for row in (row for row in rows if row.status == "ok" or not row.workload):
        variants.setdefault((row.model, label(row)), []).append(row)
    for alike in variants.values() if budget != Budget(None) else ():
        if not budget.is_kept_by(alike):
            worst = min(alike, key=lambda row: (row.within_budget is not False, not deciding_check(row)))
            yield f"{label(worst)} cannot be shown to stay within the budget: {why_not_within(worst)}"
