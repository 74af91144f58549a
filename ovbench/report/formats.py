"""Rows as text. Names from users' files stay text in every format."""

import csv
import io
import json
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ovbench.console import printable
from ovbench.errors import require_choice
from ovbench.report.columns import Column
from ovbench.report.footnotes import footnotes
from ovbench.report.layout import sections
from ovbench.results.rows import ROW_KEYS, Row

WIDTH = 100
SUFFIXES = {".md": "markdown", ".csv": "csv", ".json": "json"}


def renderer(name: str) -> Callable[[Sequence[Row]], str]:
    renderers = {"table": _table, "markdown": _markdown, "csv": _csv, "json": _json}
    require_choice("format", name, renderers)
    return renderers[name]


def terminal_table(columns: Sequence[Column]) -> str:
    width = max(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH
    columns = list(columns)
    for spare in [column for column in reversed(columns) if column.dispensable]:
        if sum(max(map(len, (column.title, *column.cells))) + 2 for column in columns) - 2 > width:
            columns.remove(spare)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for column in columns:
        table.add_column(column.title, justify="right" if column.numeric else "left", overflow="fold")
    for cells in zip(*(column.cells for column in columns), strict=True):
        table.add_row(*(Text(printable(cell)) for cell in cells))
    output = io.StringIO()
    Console(file=output, width=width, color_system=None).print(table)
    return "\n".join(line.rstrip().replace("─", "-") for line in output.getvalue().splitlines())


def wrap(text: str) -> str:
    return textwrap.fill(printable(text), WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _table(rows: Sequence[Row]) -> str:
    tables = [f"{wrap(section.heading)}\n{terminal_table(section.columns)}" for section in sections(rows)]
    return "\n\n".join([*tables, "\n".join(map(wrap, footnotes(rows)))]) + "\n"


def _markdown(rows: Sequence[Row]) -> str:
    parts = []
    for section in sections(rows):
        lines = [
            [column.title for column in section.columns],
            ["--:" if column.numeric else "---" for column in section.columns],
            *(
                [_escape(cell) for cell in cells]
                for cells in zip(*(column.cells for column in section.columns), strict=True)
            ),
        ]
        parts += [f"**{_escape(section.heading)}**", "\n".join(f"| {' | '.join(cells)} |" for cells in lines)]
    return "\n\n".join([*parts, "\n".join(f"- {_escape(note)}" for note in footnotes(rows))]) + "\n"


def _escape(text: str) -> str:
    escaped = re.sub(r"([\\`*\[\]|~$]|(?<![A-Za-z0-9])_|^[#+-])", r"\\\1", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _csv(rows: Sequence[Row]) -> str:
    output = io.StringIO()
    writer = csv.DictWriter(output, ROW_KEYS, lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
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
    return json.dumps(list(rows), indent=1) + "\n"
