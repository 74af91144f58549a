"""Rows as text. Names from users' files stay text in every format."""

import csv
import io
import itertools
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence

from rich.cells import cell_len

from ovbench.console import printable
from ovbench.errors import require_choice
from ovbench.report.columns import Column, Section
from ovbench.report.footnotes import footnotes
from ovbench.report.layout import sections
from ovbench.report.optimum_csv import optimum_records
from ovbench.report.reshaping import grouped, pivoted
from ovbench.report.selection import ordered, require_keys
from ovbench.results.rows import Row

WIDTH = 100
_MOST_FOLDED_ROWS = 200  # Folding takes a millisecond for each row.
SUFFIXES = {".md": "markdown", ".csv": "csv", ".json": "json", ".html": "html"}


def renderer(
    name: str, group_by: Sequence[str] = (), pivot: tuple[str, str] | None = None
) -> Callable[[Sequence[Row]], str]:
    """`pivot` is the key across, and the key of the cells."""
    require_choice("format", name, ("table", "markdown", "csv", "json", "html", "optimum-csv"))
    require_keys([*group_by, *(pivot or ())])

    def tables(rows: Sequence[Row]) -> list[Section]:
        return (
            pivoted(rows, group_by, *pivot)
            if pivot
            else grouped(rows, group_by)
            if group_by
            else sections(rows)
        )

    def render(rows: Sequence[Row]) -> str:
        if name == "html":
            from ovbench.report.page import render_page

            return render_page(rows, tables(rows), footnotes(rows))
        if name in ("table", "markdown"):
            return text_of(name, tables(rows), footnotes(rows))
        if name == "optimum-csv":
            return _csv(optimum_records(rows))
        if pivot:
            rows = [record for table in tables(rows) for record in _records(table, named=bool(group_by))]
        elif group_by:
            rows = ordered(rows, group_by)
        return _csv(rows) if name == "csv" else _json(rows)

    return render


def _records(table: Section, *, named: bool) -> Iterator[Row]:
    for cells in zip(*(column.cells for column in table.columns), strict=True):
        record = {column.title: cell or None for column, cell in zip(table.columns, cells, strict=True)}
        yield {"group": table.heading} | record if named else record


def terminal_table(columns: Sequence[Column]) -> str:
    width = max(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH
    widths = [max(map(cell_len, (column.title, *column.cells))) for column in columns]
    for spare in reversed(range(len(columns))):
        if columns[spare].dispensable and sum(widths) + 2 * len(widths) - 2 > width:
            columns, widths = (
                [*columns[:spare], *columns[spare + 1 :]],
                [*widths[:spare], *widths[spare + 1 :]],
            )
    if sum(widths) + 2 * len(widths) - 2 > width and len(columns[0].cells) <= _MOST_FOLDED_ROWS:
        return _folded_table(columns, width)
    padded = [
        [_pad(printable(cell), own, column.numeric) for cell in (column.title, *column.cells)]
        for column, own in zip(columns, widths, strict=True)
    ]
    header, *lines = ("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))
    return "\n".join([header, "-" * (sum(widths) + 2 * len(widths) - 2), *lines])


def _pad(text: str, width: int, right: bool) -> str:
    gap = " " * (width - cell_len(text))
    return gap + text if right else text + gap


def _folded_table(columns: Sequence[Column], width: int) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(
            Text(printable(column.title)), justify="right" if column.numeric else "left", overflow="fold"
        )
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(Text(printable(cell)) for cell in cells))
    output = io.StringIO()
    Console(file=output, width=width, color_system=None).print(table)
    return "\n".join(line.rstrip().replace("─", "-") for line in output.getvalue().splitlines())


def wrap(text: str) -> str:
    if len(text) <= WIDTH:
        return printable(text)
    return textwrap.fill(printable(text), WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def text_of(name: str, tables: Sequence[Section], notes: Sequence[str]) -> str:
    """As `table` or `markdown`."""
    if name == "markdown":
        return _markdown(tables, notes)
    drawn = [f"{wrap(table.heading)}\n{terminal_table(table.columns)}" for table in tables]
    return "\n\n".join([*drawn, "\n".join(map(wrap, notes))]).rstrip() + "\n"


def _markdown(tables: Sequence[Section], notes: Sequence[str]) -> str:
    parts = []
    for section in tables:
        lines = [
            [_escape(column.title) for column in section.columns],
            ["--:" if column.numeric else "---" for column in section.columns],
            *(
                [_escape(cell) for cell in cells]
                for cells in zip(*(column.cells for column in section.columns), strict=True)
            ),
        ]
        parts += [f"**{_escape(section.heading)}**", "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]
    return "\n\n".join([*parts, "\n".join(f"- {_escape(note)}" for note in notes)]) + "\n"


def _escape(text: str) -> str:
    escaped = re.sub(r"([\\`*\[\]|~$]|(?<![A-Za-z0-9])_|^[#+-])", r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _csv(rows: Sequence[Row]) -> str:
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


def _json(rows: Sequence[Row]) -> str:
    return "[\n" + ",\n".join(map(json.dumps, rows)) + "\n]\n"
