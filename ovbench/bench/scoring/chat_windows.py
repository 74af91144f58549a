"""A window for each conversation, of which only the assistant's tokens are scored."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.conversations import Conversation
from ovbench.text.corpus import Text, require_in_vocabulary
from ovbench.text.tokenizer import load_tokenizer, text_of


class CutChats(NamedTuple):
    tokens: np.ndarray  # Filled up with zeros.
    scored: np.ndarray
    scored_bytes: list[int]
    conversations: tuple[Conversation, ...]
    notes: list[str]
    needed: int  # The window that holds the first chat that was left out.


def cut_chats(
    text: Text,
    folder: Path,
    vocabulary: int | None,
    trust_remote_code: bool,
    lengths: tuple[int, int],
    enough: tuple[int, int],
) -> CutChats:
    """The window is the first of `lengths`, or the multiple of it that the chats need, up to the second.

    It stops once it has `enough` of both chats and tokens.
    """
    tokenizer = load_tokenizer(folder, trust_remote_code)
    chat, (step, longest) = ChatFormat(tokenizer), lengths
    kept: list[tuple[Conversation, np.ndarray, np.ndarray]] = []
    shortened = size = needed = 0
    for conversation, tokens, marks in chat.each(
        text.conversations, lambda one: (one, *chat.marked_tokens(one))
    ):
        require_in_vocabulary(tokens, vocabulary)
        marks[0] = False
        if not marks[:longest].any():
            chat.left_out.add(f"no answer in the first {longest:,} tokens", conversation.record)
            needed = needed or len(tokens)
            continue
        end = int(np.flatnonzero(marks[:longest])[-1]) + 1
        kept.append((conversation, tokens[:end], marks[:end]))
        shortened, size = shortened + bool(marks[longest:].any()), size + end
        if len(kept) >= enough[0] and size >= enough[1]:
            break
    length = min(longest, step * -(-max((len(tokens) for _, tokens, _ in kept), default=1) // step))
    windows, scored = np.zeros((len(kept), length), np.int64), np.zeros((len(kept), length), bool)
    for index, (_, tokens, marks) in enumerate(kept):
        windows[index, : len(tokens)], scored[index, : len(marks)] = tokens, marks
    notes = [f"{shortened} of {len(kept)} chats were cut at {length:,} tokens."] * bool(shortened)
    conversations = tuple(conversation for conversation, *_ in kept)
    notes += chat.notes(text.name.rpartition(":")[0])
    sizes = [len(text_of(tokens[marks], tokenizer).encode()) for _, tokens, marks in kept]
    return CutChats(windows, scored, sizes, conversations, notes, needed)
