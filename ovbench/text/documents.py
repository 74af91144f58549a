"""The text in a user's file, piece by piece."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ovbench.system.errors import InputError, suggest
from ovbench.system.files import read_lines
from ovbench.system.tables import is_table, read_records
from ovbench.text.conversations import ROLE_COLUMNS, LeftOut, has_roles, read_conversations
from ovbench.text.messages import cleaned, text_of

_TEXT_COLUMNS = ("text", "content", "document", "body", "article", "sentence", "messages")
_PAIRS = (
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)
_COLUMNS = (*((name,) for name in _TEXT_COLUMNS), *_PAIRS, *((name,) for name in ROLE_COLUMNS))
_LONGEST_PIECE = 1 << 20


def split_column(reference: str | Path) -> tuple[Path, str | None]:
    """`FILE#column` names the column that holds the text."""
    file, mark, column = str(reference).rpartition("#")
    return (Path(file), column.lower()) if mark and not Path(reference).exists() else (Path(reference), None)


def read_pieces(path: Path, column: str | None, also: Sequence[str] = ()) -> Iterator[str]:
    """Records are joined by an empty line. The columns in `also` count as text too, before any other."""
    if not is_table(path):
        yield from read_lines(path, _LONGEST_PIECE)
        return
    if has_roles(path, column):
        chats = read_conversations(path, column, LeftOut(), strict=False)
        texts: Iterable[str] = ("\n".join(turn.content or turn.text for turn in chat.turns) for chat in chats)
    else:
        texts = _texts(path, column, also)
    for index, text in enumerate(filter(str.strip, texts)):
        yield "\n\n" * bool(index) + cleaned(text)


def _texts(path: Path, column: str | None, also: Sequence[str]) -> Iterator[str]:
    known = {column} if column else {name for names in (also, *_COLUMNS) for name in names}
    columns: tuple[str, ...] = ()
    for number, record in read_records(path, known.__contains__):
        preferred = column or next((name for name in also if name in record), None)
        columns = columns or _choose_columns(path, record, preferred)
        if not column and not record.keys() & set(columns):  # Records may differ in their form.
            columns = next((names for names in _COLUMNS if record.keys() >= set(names)), columns)
        for name in (name for name in columns if isinstance(record.get(name), dict)):
            raise InputError(
                f"{path}, record {number}: '{name}' holds an object, and no text. Name another column."
            )
        yield "\n".join(_as_text(record.get(name)) for name in columns)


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
    return "\n".join(map(text_of, value)) if isinstance(value, list) else text_of(value)
