"""Records from JSON Lines, JSON, CSV and Parquet files, as people save them, one at a time."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.system.errors import InputError, summarize
from ovbench.system.files import read_lines
from ovbench.system.json_records import json_records

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_BARE: dict[type, str] = {str: "text", list: "messages"}  # What a record without names is taken for.
_OPENS_AS_CHATS = re.compile(r'\s*(\[\s*)*\{.*"(role|from)"\s*:', re.DOTALL)
_DELIMITERS = ",;\t"
_LINES_BEFORE_HEADER = 20
_LONGEST_CELL = 1 << 26


class Table(NamedTuple):
    header: list[str]  # In lower case.
    rows: Iterator[tuple[int, list[str]]]  # With their line numbers.
    delimiter: str


def is_table(path: Path) -> bool:
    """By its name, or for chats in JSON that were saved under another, by its beginning."""
    if path.suffix.lower() in SUFFIXES:
        return True
    return path.is_file() and bool(
        _OPENS_AS_CHATS.match("".join(itertools.islice(read_lines(path, 1 << 16), 20)))
    )


def read_records(path: Path, is_known: Callable[[str], bool]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line or row number, and with keys in lower case. `is_known` tells a column's name."""
    suffix = path.suffix.lower()
    if suffix in (".csv", ".tsv"):
        header, rows, _ = read_csv(path, is_known)
        numbered: Iterator[tuple[int, Any]] = (
            (line, dict(zip(header, row, strict=False))) for line, row in rows
        )
    else:
        numbered = _parquet(path) if suffix == ".parquet" else json_records(path, is_known)
    for number, record in numbered:
        fields = {_BARE[type(record)]: record} if type(record) in _BARE else record
        if not isinstance(fields, dict):
            raise InputError(f"{path}, record {number}: this is no object. Write each record in braces.")
        yield number, {str(key).strip().lower(): value for key, value in fields.items()}


def read_csv(path: Path, is_known: Callable[[str], bool]) -> Table:
    """The header is the first line with a known name, so titles above it are passed over, as are empty
    rows."""
    csv.field_size_limit(_LONGEST_CELL)
    lines = read_lines(path)
    opening = list(itertools.islice(lines, _LINES_BEFORE_HEADER))
    readings = [
        (sum(map(is_known, names)), len(names), -index, delimiter, names)
        for index, line in enumerate(opening)
        for delimiter in _DELIMITERS
        if any(
            names := [
                name.strip().lower() for name in next(csv.reader([line.rstrip("\n")], delimiter=delimiter))
            ]
        )
    ]
    if not readings:
        raise InputError(f"{path} is empty. Give a file with a header and rows.")
    known = [reading for reading in readings if reading[0]] or readings
    first_line = max(reading[2] for reading in known)
    *_, delimiter, header = max(
        (reading for reading in known if reading[2] == first_line), key=lambda r: r[:2]
    )
    skipped = 1 - first_line

    def rows() -> Iterator[tuple[int, list[str]]]:
        is_spaced = f"{delimiter} " in opening[skipped - 1]  # The header shows how the file was typed.
        rest = itertools.chain(opening[skipped:], lines)
        reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
        try:
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise csv.Error(f"it has {len(row)} cells, and the header {len(header)}")
                if any(row) and any(cell.strip() for cell in row):
                    yield skipped + reader.line_num, row
        except csv.Error as error:
            raise InputError(
                f"{path}, line {skipped + reader.line_num}: not valid CSV ({error}). "
                "Put quotes around cells that hold the separator."
            ) from None

    return Table(header, rows(), delimiter)


def _parquet(path: Path) -> Iterator[tuple[int, Any]]:
    import pyarrow
    from pyarrow import parquet

    try:
        batches = parquet.ParquetFile(path).iter_batches(batch_size=256)
        yield from enumerate((record for batch in batches for record in batch.to_pylist()), start=1)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"Cannot read {path} as Parquet ({summarize(error)[:120]}). Check the file."
        ) from None
