"""The conversations in a user's file, with their roles."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ovbench.errors import InputError
from ovbench.system.tables import read_records

ROLE_COLUMNS = ("messages", "conversations", "conversation")
PAIRED_COLUMNS = (
    ("question", "answer"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
)
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
}
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, as where an emoji was cut in two.


class Turn(NamedTuple):
    role: str
    content: str


Conversation = tuple[Turn, ...]


def read_conversations(
    path: Path, column: str | None, *, with_pairs: bool, answered: bool = True
) -> Iterator[Conversation]:
    """Nothing unless the first record is one. Pairs without roles count only `with_pairs`."""
    known = {column, *ROLE_COLUMNS, *(name for pair in PAIRED_COLUMNS for name in pair)}
    choices = [(column,)] if column else [*((name,) for name in ROLE_COLUMNS), *PAIRED_COLUMNS]
    columns: tuple[str, ...] | None = None
    is_first = True
    for number, record in read_records(path, known.__contains__):
        columns = columns or next((names for names in choices if record.keys() >= set(names)), None)
        if columns is None:
            return
        turns = _turns(record, columns, f"{path}, record {number}")
        has_roles = any(_messages(record.get(name)) for name in columns)
        if is_first and not (has_roles or (with_pairs and (answered or len(columns) == 2))):
            return
        is_first = False
        if len(columns) == 1 and not turns and record.get(columns[0]) not in (None, "", [], "[]"):
            raise InputError(
                f"{path}, record {number}: '{columns[0]}' is no list of messages. "
                "Give each a role and content, or use --chat off."
            )
        if any(turn.content.strip() for turn in turns if turn.role == "assistant" or not answered):
            yield turns


def cleaned(text: str) -> str:
    return _HALF_A_CHARACTER.sub("?", text.replace("\r\n", "\n"))


def _turns(record: dict[str, Any], columns: tuple[str, ...], place: str) -> Conversation:
    turns = []
    for name, role in zip(columns, ("user", "assistant"), strict=False):
        if messages := _messages(record.get(name)):
            turns += [_turn(message, place) for message in messages]
        elif len(columns) == 2:
            parts = (record.get(name), record.get("input") if name == "instruction" else None)
            turns.append(Turn(role, "\n\n".join(filter(None, map(_content, parts)))))
    if turns and turns[0].role != "system" and (system := _content(record.get("system"))):
        turns.insert(0, Turn("system", system))
    return tuple(turns)


def _messages(value: Any) -> list[dict[str, Any]]:
    """A table's cell holds them as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            value = json.loads(value)
        except (json.JSONDecodeError, RecursionError):
            return []
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        return []
    messages = [{str(key).lower(): own for key, own in message.items()} for message in value]
    return messages if any(message.keys() & {"role", "from"} for message in messages) else []


def _turn(message: dict[str, Any], place: str) -> Turn:
    role = str(message.get("role") or message.get("from")).strip().lower()
    if role not in _ROLES:
        raise InputError(
            f"{place}: the role '{role[:30]}' is not known. Use system, user, assistant or tool."
        )
    if _ROLES[role] == "user" and message.get("content") is None and message.get("value") is None:
        raise InputError(
            f"{place}: a message of the user has no content. Give it one, or remove the message."
        )
    return Turn(_ROLES[role], _content(message.get("content") or message.get("value")))


def _content(value: Any) -> str:
    if isinstance(value, list):
        return "".join(_content(part.get("text") if isinstance(part, dict) else part) for part in value)
    return "" if value is None else cleaned(str(value))
