"""The gate of --max-perplexity-increase. What it could not check does not pass."""

from collections.abc import Sequence

from ovbench.reporting.columns import distinct, label
from ovbench.results.fields import Row


def not_within_limit(rows: Sequence[Row]) -> list[str]:
    """The variants that were timed or were to be scored, and have no score within the limit."""
    gated = [row for row in rows if not row.task and (row.status == "ok" or not row.workload)]
    passed = {(row.model, label(row)) for row in gated if row.degraded is False}
    return distinct(label(row) for row in gated if row.degraded or (row.model, label(row)) not in passed)
