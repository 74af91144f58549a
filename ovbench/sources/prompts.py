"""The requests in a user's file: what is asked, and where the file has it, the answer."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ovbench.errors import InputError
from ovbench.sources.conversations import Conversation, Turn, read_conversations
from ovbench.sources.documents import read_pieces, split_column
from ovbench.system.files import hash_json, read_lines, stamp_of
from ovbench.system.tables import SUFFIXES

MOST_PROMPTS = 4096


class Prompt(NamedTuple):
    turns: Conversation
    answer: str


@dataclass(frozen=True)
class Prompts:
    label: str  # The file's name, and a hash of what it asks.
    prompts: tuple[Prompt, ...]

    @property
    def has_answers(self) -> bool:
        return any(prompt.answer for prompt in self.prompts)


def load_prompts(reference: str) -> Prompts:
    path, column = split_column(reference)
    return _load(path, column, stamp_of(path))


@functools.lru_cache(maxsize=4)
def _load(path: Path, column: str | None, _version: object) -> Prompts:
    prompts = tuple(itertools.islice(_read(path, column), MOST_PROMPTS))
    if not prompts:
        raise InputError(f"{path} has no prompts. Write one on each line, or give records with `messages`.")
    return Prompts(f"{path.name} ({hash_json(prompts)[:8]})", prompts)


def _read(path: Path, column: str | None) -> Iterator[Prompt]:
    is_table, is_chats = path.suffix.lower() in SUFFIXES, False
    for turns in read_conversations(path, column, with_pairs=True, answered=False) if is_table else ():
        is_chats = True
        asked, answer = (turns[:-1], turns[-1].content) if turns[-1].role == "assistant" else (turns, "")
        if any(turn.content.strip() for turn in asked):
            yield Prompt(asked, answer)
    if not is_chats:
        for text in read_pieces(path, column, also=("prompt",)) if is_table else read_lines(path):
            if text.strip():
                yield Prompt((Turn("user", text.strip()),), "")
