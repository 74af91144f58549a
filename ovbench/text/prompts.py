"""The requests in a user's file: what is asked, and where the file has it, the answer."""

import functools
import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from ovbench.system.errors import InputError
from ovbench.system.files import hash_json, read_lines, stamp_of
from ovbench.system.tables import is_table
from ovbench.text.conversations import Conversation, LeftOut, has_pairs, has_roles, read_conversations
from ovbench.text.documents import read_pieces, split_column
from ovbench.text.messages import Turn

MOST_PROMPTS = 4096
_MOST_WHOLE_CHATS = 256
_ASKING = ("user", "tool")


class Prompt(NamedTuple):
    asked: Conversation
    answer: str

    def turn_by_turn(self) -> list["Prompt"]:
        turns = self.asked.turns
        earlier = [
            at for at, turn in enumerate(turns) if turn.is_answer and at and turns[at - 1].role in _ASKING
        ]
        return [*(Prompt(replace(self.asked, turns=turns[:at]), turns[at].text) for at in earlier), self]


@dataclass(frozen=True)
class Prompts:
    reference: str  # Finds the file again from any folder.
    label: str  # The file's name, and a hash of what it asks.
    prompts: tuple[Prompt, ...]
    notes: list[str]  # Of the records that were left out.

    @property
    def has_answers(self) -> bool:
        return any(prompt.answer for prompt in self.prompts)

    def to_serve(self, by_turns: bool) -> list[list[Prompt]]:
        """Each conversation's requests. They are shuffled, as a run takes only the first."""
        prompts = random.Random(0).sample(self.prompts, len(self.prompts))
        if by_turns:
            return [prompt.turn_by_turn() for prompt in prompts[:_MOST_WHOLE_CHATS]]
        return [[prompt] for prompt in prompts]


def with_first_words(asked: Conversation, words: str) -> Conversation:
    """They go before what the user says first."""
    turns = list(asked.turns)
    at = next((at for at, turn in enumerate(turns) if turn.role == "user"), len(turns) - 1)
    turns[at] = turns[at]._replace(content=words + turns[at].content)
    return replace(asked, turns=tuple(turns))


def load_prompts(reference: str) -> Prompts:
    path, column = split_column(reference)
    return _load(path, column, stamp_of(path))


@functools.lru_cache(maxsize=4)
def _load(path: Path, column: str | None, _version: object) -> Prompts:
    left_out = LeftOut()
    prompts = tuple(itertools.islice(_read(path, column, left_out), MOST_PROMPTS))
    if not prompts:
        raise InputError(f"{path} has no prompts. Write one on each line, or give records with `messages`.")
    content = hash_json([[prompt.asked.identity(), prompt.answer] for prompt in prompts])
    reference = f"{path.absolute()}{f'#{column}' * bool(column)}"
    return Prompts(reference, f"{path.name} ({content[:8]})", prompts, left_out.notes(path.name))


def _read(path: Path, column: str | None, left_out: LeftOut) -> Iterator[Prompt]:
    if not (has_roles(path, column) or (is_table(path) and not column and has_pairs(path))):
        for text in read_pieces(path, column, also=("prompt",)) if is_table(path) else read_lines(path):
            if text.strip():
                yield Prompt(Conversation((Turn("user", text.strip()),)), "")
        return
    for conversation in read_conversations(path, column, left_out):
        *earlier, last = conversation.turns
        asked = replace(conversation, turns=tuple(earlier)) if last.role == "assistant" else conversation
        if any(turn.content.strip() for turn in asked.turns):
            yield Prompt(asked, last.text if last.role == "assistant" else "")
        else:
            left_out.add("no question", conversation.record)
