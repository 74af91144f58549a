"""The records of a JSON file, one at a time: on lines, in an array, or in a table as pandas saves it."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ovbench.system.errors import InputError
from ovbench.system.files import read_lines

LARGEST_VALUE = 64 << 20  # In characters.
_PIECE = 1 << 18
_NOT_SPACE = re.compile(r"\S")
_LONGEST_LITERAL = 16
_WRAPPERS = ("data", "rows", "records", "items", "examples", "train")


def json_records(path: Path, is_known: Callable[[str], bool]) -> Iterator[tuple[int, Any]]:
    """Each with its line, or its number in the array or table. `is_known` tells a column's name."""
    stream = _Stream(path)
    if stream.peek() == "[" and not stream.has_lists_on_lines():
        yield from enumerate(stream.items(), start=1)
    is_first = True
    while stream.peek():
        line, value = stream.line, stream.value()
        table = _as_table(value, is_known) if is_first and not stream.peek() else None
        yield from enumerate(table, start=1) if table else [(line, value)]
        is_first = False


def _as_table(value: Any, is_known: Callable[[str], bool]) -> list[Any] | None:
    """The records of a file that is one object, unless that is a record itself."""
    if not isinstance(value, dict) or not value:
        return None
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        return [dict(zip(value["columns"], row, strict=False)) for row in value["data"]]
    is_named = any(is_known(key.strip().lower()) for key in value)
    if all(isinstance(part, dict) for part in value.values()):
        labels = next(iter(value.values()))
        if not is_named and any(is_known(key.strip().lower()) for key in labels):
            return list(value.values())
        if labels and not any(is_known(key.strip().lower()) for key in labels):
            return [{name: column.get(label) for name, column in value.items()} for label in labels]
    return (
        None
        if is_named
        else next((value[key] for key in _WRAPPERS if isinstance(value.get(key), list)), None)
    )


class _Stream:
    """Holds no more of the file than the value that is being read."""

    def __init__(self, path: Path) -> None:
        self._path, self._pieces = path, read_lines(path, _PIECE)
        self._text, self._at, self.line = "", 0, 1

    def peek(self) -> str:
        """The next character after any white space, or nothing at the end."""
        while not (found := _NOT_SPACE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def has_lists_on_lines(self) -> bool:
        """Whether the array that begins here is the first of several."""
        try:
            return bool(_NOT_SPACE.search(self._text, json.JSONDecoder().raw_decode(self._text, self._at)[1]))
        except (json.JSONDecodeError, RecursionError):
            return False

    def items(self) -> Iterator[Any]:
        self._advance(self._at + 1)
        while (character := self.peek()) != "]":
            if character == ",":
                self._advance(self._at + 1)
            else:
                yield self.value()
        self._advance(self._at + 1)

    def value(self) -> Any:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except RecursionError:
                raise self._error("it is nested too deeply") from None
            except json.JSONDecodeError as error:
                is_cut = (
                    error.msg.startswith("Unterminated") or len(self._text) - error.pos < _LONGEST_LITERAL
                )
                if is_cut and len(self._text) - self._at > LARGEST_VALUE:
                    raise InputError(
                        f"{self._path}, line {self.line}: a record or table may have "
                        f"{LARGEST_VALUE >> 20} MiB. Save it as JSON Lines, or as an array of records."
                    ) from None
                if not (is_cut and self._read_more()):
                    raise self._error(error.msg) from None
            else:
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """It doubles what is held, so that a long value is parsed only a few times."""
        pieces, wanted = [self._text[self._at :]], max(_PIECE, len(self._text) - self._at)
        while wanted > 0 and (piece := next(self._pieces, "")):
            pieces.append(piece)
            wanted -= len(piece)
        self._text, self._at = "".join(pieces), 0
        return len(pieces) > 1

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self._path}, line {self.line}: not valid JSON ({cause}). Mend that record.")
