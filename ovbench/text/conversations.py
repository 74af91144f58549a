"""The one reader of chats. It turns every form of record into conversations."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovbench.system.errors import InputError
from ovbench.system.files import stamp_of
from ovbench.system.tables import is_table, read_records
from ovbench.text.messages import (
    CONTENT_KEYS,
    ROLE_KEYS,
    ROLES,
    Fields,
    Turn,
    as_json,
    decoded,
    has_content,
    lowered,
    messages_in,
    role_of,
    text_of,
    turns_of,
)

ROLE_COLUMNS = ("messages", "conversations", "conversation")
_ASKING = ("prompt", "question", "instruction", "input", "query")
_ANSWERING = ("chosen", "completion", "response", "answer", "output")
_WRAPPERS = ("body", "request", "input", "inputs", "response", "output", "outputs")
_COLUMNS = {*ROLE_COLUMNS, *_ASKING, *_ANSWERING, *_WRAPPERS, *ROLE_KEYS, *CONTENT_KEYS}
_CHAT_ID = re.compile(r"(conv|chat|session|thread|dialog|ticket|trace).*")
_TURN_NUMBER = re.compile(r"(turn|position|order|seq|sequence|step)([ _]?(id|index|idx|number|no))?")
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ")  # As in Anthropic's preference data.

NO_ANSWER, NO_MESSAGES = "no answer", "no messages that can be read"

_Records = Iterable[tuple[int, Fields]]


@dataclass(frozen=True)
class Conversation:
    turns: tuple[Turn, ...]
    tools: str = ""  # Their definitions, as JSON.
    record: int = field(default=0, compare=False)  # Messages name this, as they must not quote the text.

    def identity(self) -> list[Any]:
        """What is hashed. Stored hashes depend on its form for chats without tools."""
        turns = [turn if turn.calls else turn[:2] for turn in self.turns]
        return [*turns, self.tools] if self.tools else list(turns)

    def asked(self) -> "Conversation":
        """Up to its last answer."""
        last = max(at for at, turn in enumerate(self.turns) if turn.is_answer)
        return replace(self, turns=self.turns[:last])


class LeftOut:
    """Counts the records that gave no conversation, by their cause."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._first: dict[str, int] = {}

    def add(self, cause: str, record: int) -> None:
        self.counts[cause] += 1
        self._first.setdefault(cause, record)

    def notes(self, file: str) -> list[str]:
        return [
            f"{count:,} {'record' if count == 1 else 'records'} of {file} {'was' if count == 1 else 'were'} "
            f"left out, with {cause} (the first is record {self._first[cause]})."
            for cause, count in self.counts.items()
        ]


def has_roles(path: Path, column: str | None) -> bool:
    """Whether any record is a chat, or was meant to be one."""
    return is_table(path) and _has_roles(path.absolute(), column, stamp_of(path))


def has_pairs(path: Path) -> bool:
    """Whether its first record has more than the bare text of a question, such as its answer or a passage."""
    _, record = next(iter(_records(path, None)), (0, {}))
    fields = _unwrapped(record)
    asking = [name for name in _ASKING if name in fields]
    others = {*_ANSWERING, *asking[1:], "context", "system", "history"}
    return bool(asking) and bool(asking[0] not in record or others & fields.keys())


def read_conversations(
    path: Path, column: str | None, left_out: LeftOut, *, strict: bool = True
) -> Iterator[Conversation]:
    """Pairs without roles count too. With `strict`, a message that no template could take is an error."""
    for number, record in _with_turns_joined(_records(path, column)):
        messages = _messages(fields := _unwrapped(record))
        try:
            turns = _numbered_calls(turn for message in messages for turn in turns_of(message))
        except ValueError:
            turns = ()
        if strict:
            _require_sound(messages, turns, f"{path}, record {number}")
        if not any(turn.text.strip() for turn in turns):
            left_out.add(NO_MESSAGES if messages or _looks_like_chat(record) else NO_ANSWER, number)
            continue
        system = text_of(_first(fields, ("system", "system_prompt", "system_instruction", "instructions")))
        opening = (Turn("system", system),) if system and turns[0].role != "system" else ()
        yield Conversation(opening + turns, _tools(fields), number)


@functools.lru_cache(maxsize=16)
def _has_roles(path: Path, column: str | None, _version: object) -> bool:
    for _, record in _records(path, column):
        fields = _unwrapped(record)
        is_preference = "chosen" in fields and _messages(fields)
        if (
            _is_turn(record)
            or is_preference
            or _looks_like_chat(record)
            or any(map(messages_in, fields.values()))
        ):
            return True
    return False


def _records(path: Path, column: str | None) -> _Records:
    for number, record in read_records(path, ({column} if column else _COLUMNS).__contains__):
        yield number, {"messages": record.get(column)} if column else record


def _looks_like_chat(record: Fields) -> bool:
    """Also when it cannot be read."""
    cells = (record.get(name) for name in ROLE_COLUMNS)
    return any(
        re.match(r"\s*\[\s*\{", cell) if isinstance(cell, str) else any(map(lowered, cell))
        for cell in cells
        if isinstance(cell, str | list)
    )


def _is_turn(record: Fields) -> bool:
    """A row that is one message. An `author` or `sender` may as well be a person, so its value decides."""
    if not any(key in record for key in (*CONTENT_KEYS, "tool_calls")) or any(
        map(record.get, ROLE_COLUMNS[:2])
    ):
        return False
    is_named = any(key in record for key in ROLE_KEYS) and role_of(record) in ROLES
    return is_named or bool(record.get("role") and "content" in record)


def _with_turns_joined(records: _Records) -> _Records:
    """Rows of one turn each become a record for each chat: by its id, or else at each system message."""
    rest = iter(records)
    for number, record in rest:
        if _is_turn(record):
            yield from _joined([(number, record), *rest])
        else:
            yield number, record


def _joined(rows: list[tuple[int, Fields]]) -> _Records:
    names = [name for name in rows[0][1] if name not in (*ROLE_KEYS, *CONTENT_KEYS)]
    is_repeated = len({str(row.get("id")) for _, row in rows}) < len(rows)
    key = next((name for name in names if _CHAT_ID.fullmatch(name) or (name == "id" and is_repeated)), None)
    order = next((name for name in names if _TURN_NUMBER.fullmatch(name)), None)
    chats: dict[str, list[tuple[int, Fields]]] = {}
    chat = ""
    for number, row in rows:
        if key and row.get(key) not in (None, ""):  # Merged cells leave an id in the first row only.
            chat = str(row[key]).strip()
        elif not key and ROLES.get(role_of(row) or "") == "system":
            chat = str(number)
        chats.setdefault(chat, []).append((number, row))
    for numbered in chats.values():
        turns = [row for _, row in numbered]
        if key and order and all(str(row.get(order)).strip().isdecimal() for row in turns):
            turns.sort(key=lambda row: int(row[order]))
        yield numbered[0][0], {"messages": turns, "tools": turns[0].get("tools")}


def _unwrapped(record: Fields) -> Fields:
    """Logs and batch files hold the request and the response as objects."""
    fields = dict(record)
    for name in _WRAPPERS:
        if (inner := lowered(decoded(record.get(name)))) and not messages_in(inner):
            del fields[name]
            inner = lowered(inner.get("body")) or inner
            choices = inner.pop("choices", None)
            if name in _ANSWERING or name == "outputs":
                first = lowered(choices[0]) if isinstance(choices, list) and choices else inner
                inner = {"output": _first(first, ("message", "messages", *_ANSWERING, *CONTENT_KEYS))}
            fields |= inner
    return fields


def _messages(fields: Fields) -> list[Fields]:
    unknown = [
        name for name in fields if name not in (*_ANSWERING, "rejected", "tools", "functions", "tool_calls")
    ]
    asked = next(filter(None, (_as_messages(fields.get(name)) for name in (*ROLE_COLUMNS, *unknown))), [])
    if not asked and not _looks_like_chat(fields) and (name := next(filter(fields.get, _ASKING), None)):
        passage = _first(fields, ("input", "context") if name != "input" else ("context",))
        question = "\n\n".join(filter(None, map(text_of, (fields[name], passage))))
        history = decoded(fields.get("history"))
        earlier = itertools.chain.from_iterable(history) if isinstance(history, list) else ()
        roles = itertools.cycle(("user", "assistant"))
        asked = [
            {"role": role, "content": text} for text, role in zip([*earlier, question], roles, strict=False)
        ]
    answer = _first(fields, _ANSWERING)
    answers = _as_messages(answer) or ([{"role": "assistant", "content": answer}] if asked and answer else [])
    if answers and ROLES.get(role_of(answers[0]) or "") in ("system", "user"):
        return answers  # The whole chat, as `chosen` often is.
    is_answered = asked and ROLES.get(role_of(asked[-1]) or "") == "assistant"
    return asked if is_answered or not asked else asked + answers


def _as_messages(cell: Any) -> list[Fields]:
    if isinstance(cell, str) and cell.lstrip().startswith("Human: ") and "\n\nAssistant:" in cell:
        _, *parts = _SPEAKER.split(cell.strip())
        return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    return messages_in(cell)


def _first(fields: Fields, names: Iterable[str]) -> Any:
    return next((fields[name] for name in names if fields.get(name) not in (None, "", [])), None)


def _numbered_calls(turns: Iterable[Turn]) -> tuple[Turn, ...]:
    """Calls that follow each other are one turn. Their ids become those that every template takes."""
    joined: list[Turn] = []
    ids, waiting = (f"call{number:05}" for number in itertools.count(1)), dict[str, str]()
    for turn in turns:
        calls = tuple(call._replace(id=next(ids)) for call in turn.calls)
        waiting |= {new.id: old.id for old, new in zip(turn.calls, calls, strict=True)}
        if turn.role == "tool" and waiting:
            answered = next((new for new, old in waiting.items() if old == turn.call_id), next(iter(waiting)))
            del waiting[answered]
            joined.append(turn._replace(call_id=answered))
        elif calls and not turn.content and joined and joined[-1].role == "assistant":
            joined[-1] = joined[-1]._replace(calls=joined[-1].calls + calls)
        else:
            joined.append(turn._replace(calls=calls, call_id=""))
    return tuple(joined)


def _require_sound(messages: list[Fields], turns: tuple[Turn, ...], place: str) -> None:
    for role in (turn.role for turn in turns if turn.role not in ROLES.values()):
        shown = f"the role '{role}'" if re.fullmatch(r"[\w-]{1,20}", role) else "the role of a message"
        raise InputError(f"{place}: {shown} is not known. Use system, user, assistant or tool.")
    if any(ROLES.get(role_of(message) or "") == "user" and not has_content(message) for message in messages):
        raise InputError(
            f"{place}: a message of the user has no content. Give it one, or remove the message."
        )


def _tools(fields: Fields) -> str:
    """In OpenAI's form, which templates expect."""
    given, tools = decoded(_first(fields, ("tools", "functions"))), []
    for tool in map(decoded, given if isinstance(given, list) else [given]):
        if isinstance(tool, dict) and (function := tool.get("function") or tool).get("name"):
            named = {key.replace("input_schema", "parameters"): value for key, value in function.items()}
            kept = {key: value for key, value in named.items() if key != "type" and value is not None}
            tools.append({"type": "function", "function": kept})
    return as_json(tools) if tools else ""
