"""Tables that the user shapes: grouped by any keys, or pivoted. Whatever else differs gets a column."""

from collections.abc import Sequence

from ovbench.reporting import columns
from ovbench.reporting.columns import Cell, Section, distinct, shown, tabulate
from ovbench.results.fields import Row
from ovbench.results.schema import CASE_KEYS
from ovbench.system.console import number
from ovbench.system.terminal import Column

_IDENTITY = (*CASE_KEYS, "other_settings", "machine", "gpu", "synthetic", "phase", "task", "metric")
_LAST_RESORT = ("run", "result")


def grouped(rows: Sequence[Row], keys: Sequence[str]) -> list[Section]:
    figures = columns.TIMING | {"score": columns.TASK["score"], "perplexity": _perplexity(rows)}
    return [
        tabulate(
            heading, members, _names(members, _telling_apart(members, ())) | {"status": _status}, figures
        )
        for heading, members in _groups(rows, keys).items()
    ]


def pivoted(rows: Sequence[Row], keys: Sequence[str], across: str, value: str) -> list[Section]:
    """No cell is an average: rows that would share one stand on lines of their own."""
    tables = []
    for heading, members in _groups(
        [row for row in rows if row.get(value) is not None or row.status != "ok"], keys
    ).items():
        telling = _telling_apart(members, (across,))
        lines: dict[object, tuple[Row, dict[object, str]]] = {}  # Each with its cells.
        for row in members:
            cell = (
                row.status
                if row.get(value) is None
                else number(row.get(value))
                if isinstance(row.get(value), float)
                else str(row.get(value))
            )
            identity: tuple[object, ...] = tuple(map(row.get, telling))
            while identity in lines and row.get(across) in lines[identity][1]:
                identity = (*identity, None)
            lines.setdefault(identity, (row, {}))[1][row.get(across)] = cell
        named = tabulate(heading, [row for row, _ in lines.values()], _names(members, telling), {})
        figures = [
            Column(f"{across} {name}", [cells.get(name, "") for _, cells in lines.values()], True)
            for name in distinct(row.get(across) for row in members)
        ]
        tables.append(Section(f"{heading}: {value}", [*named.columns, *figures]))
    return tables


def _groups(rows: Sequence[Row], keys: Sequence[str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(", ".join(f"{key} {row.get(key)}" for key in keys) or "All rows", []).append(row)
    return groups


def _telling_apart(rows: Sequence[Row], ignored: Sequence[str]) -> list[str]:
    telling = [key for key in _IDENTITY if key not in ignored and len({row.get(key) for row in rows}) > 1]
    for key in _LAST_RESORT:
        if key not in ignored and len({tuple(map(row.get, (*telling, *ignored))) for row in rows}) < len(
            rows
        ):
            telling.append(key)
    return telling


def _names(rows: Sequence[Row], keys: Sequence[str]) -> dict[str, Cell]:
    return {key.replace("_", " "): shown(key) for key in keys or ["variant"]}


def _status(row: Row) -> str | None:
    return None if row.status == "ok" else row.status


def _perplexity(rows: Sequence[Row]) -> Cell:
    return columns.marked(
        shown("perplexity", number), distinct(columns.protocol(row) for row in rows if row.text)
    )
