"""A window for each conversation, of which only the assistant's tokens are scored."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovbench.sources.chat_tokens import marked_tokens
from ovbench.sources.conversations import Conversation
from ovbench.sources.text import load_tokenizer, require_in_vocabulary


class CutChats(NamedTuple):
    tokens: np.ndarray  # Filled up with zeros.
    scored: np.ndarray
    read: int  # Conversations, with those that have no answer within a window.
    shortened: int


def cut_chats(
    conversations: Sequence[Conversation],
    folder: Path,
    vocabulary: int | None,
    trust_remote_code: bool,
    length: int,
    enough: tuple[float, float],
) -> CutChats:
    """It stops at `enough` windows, or tokens."""
    tokenizer, read, shortened, size = load_tokenizer(folder, trust_remote_code), 0, 0, 0
    kept: list[tuple[np.ndarray, np.ndarray]] = []
    for conversation in conversations:
        if len(kept) >= enough[0] or size >= enough[1]:
            break
        tokens, marks = marked_tokens(conversation, tokenizer)
        require_in_vocabulary(tokens, vocabulary)
        read, marks[0] = read + 1, False
        if marks[:length].any():
            end = int(np.flatnonzero(marks[:length])[-1]) + 1
            kept.append((tokens[:end], marks[:end]))
            shortened, size = shortened + bool(marks[length:].any()), size + end
    windows, scored = np.zeros((len(kept), length), np.int64), np.zeros((len(kept), length), bool)
    for index, (tokens, marks) in enumerate(kept):
        windows[index, : len(tokens)], scored[index, : len(marks)] = tokens, marks
    return CutChats(windows, scored, read, shortened)
