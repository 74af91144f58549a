"""Rows as text. Names from users' files stay text in every format."""

import csv
import io
import itertools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ovbench.reporting import markdown
from ovbench.reporting.columns import Section
from ovbench.reporting.finding import findings
from ovbench.reporting.footnotes import circumstances, footnotes, pressing_notes
from ovbench.reporting.layout import sections
from ovbench.reporting.optimum_csv import optimum_records
from ovbench.reporting.reshaping import grouped, pivoted
from ovbench.reporting.selection import ordered, row_key
from ovbench.results.fields import Keys, Row
from ovbench.system.console import printable
from ovbench.system.errors import require_choice
from ovbench.system.terminal import terminal_table, wrap

_SUFFIXES = {".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html"}


def chosen_format(name: str | None, output: str | os.PathLike[str] | None) -> str:
    return name or _SUFFIXES.get(Path(output or "").suffix.lower(), "table")


def renderer(
    name: str,
    group_by: Sequence[str] = (),
    pivot: tuple[str, str] | None = None,
    *,
    details: bool = False,
    command: str | None = None,
) -> Callable[[Sequence[Row]], str]:
    """`pivot` is the key across, and the key of the cells. A page shows `command`."""
    name = require_choice("format", name, ("table", "markdown", "csv", "json", "html", "optimum-csv"))
    group_by, pivot = list(map(row_key, group_by)), pivot and (row_key(pivot[0]), row_key(pivot[1]))

    def tables(rows: Sequence[Row]) -> list[Section]:
        return (
            pivoted(rows, group_by, *pivot)
            if pivot
            else grouped(rows, group_by)
            if group_by
            else sections(rows, details=details or name == "html")
        )

    def render(rows: Sequence[Row]) -> str:
        if name == "html":
            from ovbench.reporting.page import render_page, report_page

            return render_page(report_page(rows, tables(rows), command))
        if name in ("table", "markdown"):
            notes = footnotes(rows) if details else pressing_notes(rows, "--details shows")
            return text_of(name, tables(rows), notes, [*findings(rows), *circumstances(rows)])
        if name == "optimum-csv":
            return _csv(optimum_records(rows))
        if pivot:
            records = [record for table in tables(rows) for record in _records(table, named=bool(group_by))]
        else:
            records = [row.flat() for row in ordered(rows, group_by)]
        return _csv(records) if name == "csv" else _json(records)

    return render


def _records(table: Section, *, named: bool) -> Iterator[Keys]:
    for cells in zip(*(column.cells for column in table.columns), strict=True):
        record = {column.title: cell or None for column, cell in zip(table.columns, cells, strict=True)}
        yield {"group": table.heading} | record if named else record


def text_of(name: str, tables: Sequence[Section], notes: Sequence[str], opening: Sequence[str] = ()) -> str:
    """As `table` or `markdown`."""
    if name == "markdown":
        parts = (
            part
            for table in tables
            for part in (f"**{markdown.escaped(table.heading)}**", markdown.table(table))
        )
        return markdown.document("\n".join(map(markdown.prose, opening)), *parts, markdown.bullets(notes))
    drawn = (f"{wrap(table.heading)}\n{terminal_table(table.columns)}" for table in tables)
    return markdown.document("\n".join(map(wrap, opening)), *drawn, "\n".join(map(wrap, notes)))


def _csv(rows: Sequence[Keys]) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(
        output, list(dict.fromkeys(itertools.chain.from_iterable(rows))), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items() if value is not None} for row in rows)
    return output.getvalue()


def _inert(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula."""
    if isinstance(value, dict | list):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _json(rows: Sequence[Keys]) -> str:
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
