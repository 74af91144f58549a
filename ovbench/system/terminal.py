"""Tables and paragraphs that fit a terminal."""

import io
import shutil
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from rich.cells import cell_len

from ovbench.system.console import printable

WIDTH = 100
# rich takes a millisecond for each row, so it draws only the tables whose cells must be folded.
_MOST_FOLDED_ROWS = 200


@dataclass(frozen=True)
class Column:
    title: str
    cells: list[str]
    numeric: bool
    dispensable: bool = False  # Left out when the terminal is too narrow for all.

    @cached_property
    def width(self) -> int:
        return max(map(cell_len, (self.title, *self.cells)))

    def first(self, count: int) -> "Column":
        return replace(self, cells=self.cells[:count])


def fitting(columns: Sequence[Column]) -> list[Column]:
    """Without the dispensable ones that the terminal has no room for."""
    kept, room = list(columns), _terminal_width()
    for spare in reversed(range(len(kept))):
        if kept[spare].dispensable and sum(column.width + 2 for column in kept) - 2 > room:
            del kept[spare]
    return kept


def _terminal_width() -> int:
    return max(WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else WIDTH


def terminal_table(columns: Sequence[Column]) -> str:
    columns, width = fitting(columns), _terminal_width()
    widths = [column.width for column in columns]
    if sum(widths) + 2 * len(widths) - 2 > width and len(columns[0].cells) <= _MOST_FOLDED_ROWS:
        return _folded_table(columns, width)
    padded = [
        [_pad(printable(cell), width, column.numeric) for cell in (column.title, *column.cells)]
        for column, width in zip(columns, widths, strict=True)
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
