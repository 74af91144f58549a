"""One message of a chat, from the ways in which APIs, data sets and spreadsheets spell it."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

ROLE_KEYS = ("role", "from", "author", "speaker", "sender")
CONTENT_KEYS = ("content", "value", "text", "parts", "message", "utterance")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter", "customer"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "model", "bot", "bard", "bing", "ai", "agent"), "assistant"
    ),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(
        ("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"
    ),
    "function_call_output": "tool",
}
_PARTS_THAT_CALL = ("tool_use", "tool_call", "function_call")
_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")  # JSON can spell one, as where an emoji was cut in two.
_OPENS_STRUCTURE = re.compile(r"\s*(\[\s*[{\]]|\{)")

Fields = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: str  # As JSON.
    id: str = ""

    def spelt(self) -> str:
        return f'{{"name": {json.dumps(self.name, ensure_ascii=False)}, "arguments": {self.arguments}}}'


class Turn(NamedTuple):
    role: str
    content: str
    calls: tuple[Call, ...] = ()
    call_id: str = ""  # Of the call whose result it is.

    @property
    def text(self) -> str:
        """With its calls, as JSON on lines of their own."""
        return "\n".join(filter(None, [self.content, *(call.spelt() for call in self.calls)]))

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant" and bool(self.text.strip())


def cleaned(text: str) -> str:
    return _HALF_A_CHARACTER.sub("?", text.replace("\r\n", "\n"))


def decoded(cell: Any) -> Any:
    """A table's cell holds a list or an object as JSON, or from pandas in Python's spelling."""
    if not (isinstance(cell, str) and _OPENS_STRUCTURE.match(cell)):
        return cell
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(
                re.sub(r"\}\n +\{", "}, {", cell.strip())
            )  # NumPy puts no commas between.
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return cell


def lowered(value: Any) -> Fields:
    """An object's fields by their names in lower case. Anything else has none."""
    return (
        {str(key).strip().lower(): field for key, field in value.items()} if isinstance(value, dict) else {}
    )


def role_of(message: Fields) -> str | None:
    """As the file has it, in lower case."""
    role = next((message[key] for key in ROLE_KEYS if message.get(key)), None)
    if isinstance(role, dict):
        role = lowered(role).get("role")
    elif role is None and message.get("type") in (*ROLES, "reasoning"):  # LangChain's, and OpenAI's items.
        role = message["type"]
    return None if role is None else str(role).strip().lower()


def messages_in(cell: Any) -> list[Fields]:
    """None unless it is a message with a role, or a list of them."""
    value = decoded(cell)
    listed = [lowered(decoded(item)) for item in value] if isinstance(value, list) else [lowered(value)]
    has_roles = any(map(role_of, listed)) if isinstance(value, list) else role_of(listed[0]) in ROLES
    return listed if has_roles and all(listed) else []


def has_content(message: Fields) -> bool:
    return any(message.get(key) is not None for key in CONTENT_KEYS)


def turns_of(message: Fields) -> Iterator[Turn]:
    """Some APIs put the results of tools into a message of the user's, and those come first."""
    given = role_of(message) or ""
    role, body = (
        ROLES.get(given, given),
        next((message[key] for key in CONTENT_KEYS if message.get(key)), None),
    )
    if role == "call":
        yield Turn("assistant", "", _calls(message if "name" in message else body))
    elif role == "tool":
        result = message.get("output") if body is None else body
        yield Turn(role, _result_text(result), call_id=_id_in(message))
    elif role != "reasoning":
        parts = list(map(lowered, body)) if isinstance(body, list) else []
        results = [
            part for part in parts if part.get("type") == "tool_result" or part.get("functionresponse")
        ]
        for part in results:
            result = lowered(part.get("functionresponse")).get("response") or part.get("content")
            yield Turn("tool", _result_text(result), call_id=_id_in(part))
        calling = [part for part in parts if part.get("type") in _PARTS_THAT_CALL or part.get("functioncall")]
        calls = _calls(calling or message.get("tool_calls") or message.get("function_call"))
        if (text := text_of(body)) or not results:
            yield Turn(role, text, calls)


def text_of(content: Any) -> str:
    """Of its parts, only those that are text."""
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        part = lowered(content)
        is_text = "text" in str(part.get("type") or "text")
        return text_of(next((part[key] for key in CONTENT_KEYS if part.get(key)), None)) if is_text else ""
    return "" if content is None or content != content else cleaned(str(content))  # pandas has NaN for none.


def as_json(value: Any) -> str:
    return cleaned(json.dumps(value, ensure_ascii=False, default=str))


def _result_text(result: Any) -> str:
    is_parts = isinstance(result, list) and all("type" in lowered(part) for part in result)
    return as_json(result) if isinstance(result, dict | list) and not is_parts else text_of(result)


def _id_in(fields: Fields) -> str:
    return str(
        next((fields[key] for key in ("tool_call_id", "tool_use_id", "call_id") if fields.get(key)), "")
    )


def _calls(given: Any) -> tuple[Call, ...]:
    value, calls = decoded(given), []
    for outer in map(lowered, value if isinstance(value, list) else [value] if value else []):
        inner = lowered(outer.get("function") or outer.get("functioncall")) or outer
        if not inner.get("name"):
            raise ValueError("a tool call has no name")
        found = (inner[key] for key in ("arguments", "input", "args", "parameters") if inner.get(key))
        calls.append(
            Call(
                str(inner["name"]),
                as_json(decoded(next(found, {}))),
                _id_in(outer) or str(outer.get("id") or ""),
            )
        )
    return tuple(calls)
