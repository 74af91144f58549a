"""The text in a user's file, piece by piece."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovbench.errors import InputError, suggest
from ovbench.sources.conversations import PAIRED_COLUMNS, ROLE_COLUMNS, cleaned
from ovbench.system.files import read_lines
from ovbench.system.tables import SUFFIXES, read_records

_TEXT_COLUMNS = ("text", "content", "document", "body", "article", "sentence", "messages")
_COLUMNS = (*((name,) for name in _TEXT_COLUMNS), *PAIRED_COLUMNS, *((name,) for name in ROLE_COLUMNS))
_LONGEST_PIECE = 1 << 20


def split_column(reference: str | Path) -> tuple[Path, str | None]:
    """`FILE#column` names the column that holds the text."""
    file, mark, column = str(reference).rpartition("#")
    return (Path(file), column.lower()) if mark and not Path(reference).exists() else (Path(reference), None)


def read_pieces(path: Path, column: str | None, also: Sequence[str] = ()) -> Iterator[str]:
    """Records are joined by an empty line. The columns in `also` count as text too, before any other."""
    if path.suffix.lower() not in SUFFIXES:
        yield from read_lines(path, _LONGEST_PIECE)
        return
    known = {column} if column else {name for names in (also, *_COLUMNS) for name in names}
    columns: tuple[str, ...] = ()
    separator = ""
    for _, record in read_records(path, known.__contains__):
        preferred = column or next((name for name in also if name in record), None)
        columns = columns or _choose_columns(path, record, preferred)
        if (text := "\n".join(_as_text(record.get(name)) for name in columns)).strip():
            yield separator + cleaned(text)
            separator = "\n\n"


def _choose_columns(path: Path, record: dict[str, Any], asked: str | None) -> tuple[str, ...]:
    if asked and asked not in record:
        raise InputError(f"{path} has no column '{asked}'. {suggest(asked, record)}")
    choices = [(asked,)] if asked else _COLUMNS
    if found := next((names for names in choices if all(name in record for name in names)), None):
        return found
    textual = [
        name for name, value in record.items() if isinstance(value, str) and not value.strip().isdecimal()
    ]
    if len(textual) == 1 and " " not in textual[0]:
        return (textual[0],)
    names = ", ".join(name[:30] for name in record)
    raise InputError(
        f"{path} has no column named text (it has: {names}). Add that header, or give {path}#COLUMN."
    )


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        parts = (part.get("content", part.get("value")) if isinstance(part, dict) else part for part in value)
        return "\n".join(map(_as_text, parts))
    return "" if value is None else str(value)
