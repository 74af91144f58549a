"""The prose, chats and code that ovbench brings. A model wrote them for it, so none is in any corpus."""

import sysconfig
from pathlib import Path

from ovbench.system.errors import InputError
from ovbench.text.conversations import Conversation, LeftOut, read_conversations
from ovbench.text.corpus import Passage

BUILTIN = "builtin"
SAMPLES_OF_A_KIND = 16
_FOLDER = Path(__file__).parent
BUILTIN_CHATS = _FOLDER / "chats.jsonl"
_LONG_SAMPLES, _MOST_CHARACTERS_A_TOKEN = 4, 8

Sample = Passage | Conversation


def is_builtin(reference: object) -> bool:
    return isinstance(reference, str) and reference.lower() == BUILTIN


def builtin_samples() -> dict[str, list[Sample]]:
    return {
        "prose": _passages("prose.txt"),
        "chat": list(read_conversations(BUILTIN_CHATS, None, LeftOut())),
        "code": _passages("code.txt"),
    }


def long_samples(tokens: int) -> list[Sample]:
    """Of Python's own library, which is the one long text that every machine has."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    text = "".join(file.read_text("utf-8", "replace") for file in files)
    length, step = _MOST_CHARACTERS_A_TOKEN * tokens, len(text) // _LONG_SAMPLES
    if step < length:
        raise InputError(f"The built-in text fills no window of {tokens:,} tokens. Give --data.")
    return [Passage("\n", text[at * step : at * step + length]) for at in range(_LONG_SAMPLES)]


def _passages(name: str) -> list[Sample]:
    pieces = (piece.strip().partition(" ") for piece in (_FOLDER / name).read_text("utf-8").split("\n%%\n"))
    return [Passage(first, space + rest) for first, space, rest in pieces]
