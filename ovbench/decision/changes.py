"""The table of `ovbench compare`."""

from collections.abc import Sequence

from ovbench.decision.comparison import Change
from ovbench.system.console import number
from ovbench.system.terminal import Column, terminal_table


def changes_table(changes: Sequence[Change], *, interleaved: bool) -> str:
    def percent(change: Change) -> str:
        if change.change is None:
            return ""
        has_interval = change.change_low is not None
        return f"{change.change:+.1%}" + (
            f" ({change.change_low:+.1%} to {change.change_high:+.1%})" if has_interval else ""
        )

    names = {
        "model": [change.model for change in changes],
        "variant": [change.variant for change in changes],
        "kernel": [change.kernel for change in changes],
        "case": [change.case for change in changes],
    }
    columns = [
        *(
            Column(title, cells, False)
            for title, cells in names.items()
            if title == "variant" or len(set(cells) - {""}) > 1
        ),
        Column("measure", [change.measure for change in changes], False),
        Column("old", [number(change.old, 4) if change.old else "" for change in changes], True),
        Column("new", [number(change.new, 4) if change.new else "" for change in changes], True),
        Column("change", [percent(change) for change in changes], False),
        Column("verdict", [("FAIL: " if change.fails else "") + change.verdict for change in changes], False),
    ]
    drift = "OLD and NEW took turns." if interleaved else "Drift between the two runs is not in it."
    note = f"Times are in ms, and changes have a 95% interval. {drift}"
    return f"{terminal_table(columns)}\n\n{note}"
