"""Text as windows of tokens. Its functions are called in a child process."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.system.console import warn
from ovbench.system.errors import InputError
from ovbench.text.builtin import Sample
from ovbench.text.chat_tokens import ChatFormat
from ovbench.text.conversations import Conversation
from ovbench.text.corpus import Passage, Text, require_in_vocabulary, tokenize
from ovbench.text.openings import shared_length
from ovbench.text.tokenizer import adds_bos, load_tokenizer, text_of

DEFAULT_WINDOWS = 16


class Window(NamedTuple):
    sample: Sample
    tokens: np.ndarray  # Up to the last that is scored.
    scored: np.ndarray
    scored_bytes: int  # In UTF-8.


class Cut(NamedTuple):
    windows: list[Window]
    start_with_bos: bool = False
    asking: tuple[int, ...] = ()  # The template's tokens for a question.
    notes: tuple[str, ...] = ()
    needed: int = 0  # The window that holds the first chat that was left out.


class Reader(NamedTuple):
    """A model's tokenizer, before it is loaded. `folder` may be a GGUF file."""

    folder: Path
    vocabulary: int | None
    trust_remote_code: bool


class _Codec:
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]

    def __init__(self, reader: Reader) -> None:
        self._vocabulary = reader.vocabulary
        if reader.folder.is_file():
            inner, self.tokenizer = GgufTokenizer(reader.folder), None
            self.encode, self.decode = functools.partial(inner.encode, with_bos=False), inner.decode
            self.bos = [inner.bos] * inner.adds_bos
        else:
            self.tokenizer = tokenizer = load_tokenizer(reader.folder, reader.trust_remote_code)
            self.encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
            self.decode = functools.partial(text_of, tokenizer=tokenizer)
            self.bos = [tokenizer.bos_token_id] * adds_bos(tokenizer)

    def window(self, sample: Sample, tokens: np.ndarray, scored: np.ndarray) -> Window:
        require_in_vocabulary(tokens, self._vocabulary)
        end = int(np.flatnonzero(scored)[-1]) + 1
        return Window(sample, tokens[:end], scored[:end], len(self.decode(tokens[scored].tolist()).encode()))

    def of_passage(self, passage: Passage, longest: int | None) -> Window:
        opening = self.encode(passage.opening)[-max(1, longest // 2 - 1) if longest else 0 :]
        opening, scored = self.bos + opening or self.encode("\n"), self.encode(passage.scored)
        if longest and len(opening) + len(scored) > longest:
            opening = opening[: longest - 1]
            scored = scored[: longest - len(opening)]
            passage = Passage(passage.opening, self.decode(scored))
        tokens = np.array(opening + scored, np.int64)
        return self.window(passage, tokens, np.arange(len(tokens)) >= len(opening))


def cut_text(reader: Reader, text: Text, length: int, asked: int | None) -> Cut:
    codec = _Codec(reader)
    if codec.tokenizer is None:
        tokens = np.array(codec.bos + codec.encode(text.content), np.int64)
    else:
        tokens = tokenize(text, codec.tokenizer, reader.vocabulary)
    rows, scored = _whole_windows(tokens, length, asked, text.name), np.arange(length) > 0
    if codec.bos:  # Such a model was trained never to be without it.
        rows[:, 0] = codec.bos[0]
    passages = (Passage(codec.decode(row[:1]), codec.decode(row[1:])) for row in rows.tolist())
    return Cut([codec.window(*pair, scored) for pair in zip(passages, rows, strict=True)], bool(codec.bos))


def cut_samples(reader: Reader, samples: Sequence[Sample], longest: int | None, has_template: bool) -> Cut:
    """A window for each. A chat that the model cannot take as one is read as plain text."""
    codec, windows, notes = _Codec(reader), [], tuple[str, ...]()
    chat = ChatFormat(codec.tokenizer) if has_template else None
    for sample in samples:
        if isinstance(sample, Passage):
            windows.append(codec.of_passage(sample, longest))
        elif chat and (marked := chat.marked_tokens(sample))[1][1:longest].any():
            windows.append(codec.window(sample, marked[0][:longest], marked[1][:longest]))
        else:
            asked = "".join(f"{turn.text}\n\n" for turn in sample.asked().turns)
            windows.append(codec.of_passage(Passage(asked, sample.turns[-1].text), longest))
            notes += (
                "The chats do not fit the window with their template, so they were plain text.",
            ) * bool(chat)
    return Cut(windows, bool(codec.bos), chat.asking() if chat else (), notes[:1])


def cut_chats(reader: Reader, text: Text, longest: int, enough: tuple[int, int]) -> Cut:
    """Only the assistant's tokens are scored. It stops once it has `enough` of both chats and tokens."""
    codec, windows = _Codec(reader), list[Window]()
    chat = ChatFormat(codec.tokenizer)
    shortened = size = needed = 0
    for conversation, tokens, marks in chat.each(
        text.conversations, lambda one: (one, *chat.marked_tokens(one))
    ):
        marks[0] = False
        if not marks[:longest].any():
            chat.left_out.add(f"no answer in the first {longest:,} tokens", conversation.record)
            needed = needed or len(tokens)
            continue
        size -= shared_length(windows[-1].tokens, tokens[: marks.argmax()]) if windows else 0  # It runs once.
        windows.append(codec.window(conversation, tokens[:longest], marks[:longest]))
        shortened, size = shortened + bool(marks[longest:].any()), size + len(windows[-1].tokens)
        if len(windows) >= enough[0] and size >= enough[1]:
            break
    notes = [f"{shortened} of {len(windows)} chats were cut at {longest:,} tokens."] * bool(shortened)
    return Cut(windows, False, chat.asking(), (*notes, *chat.notes(text.name.rpartition(":")[0])), needed)


def longest_first(conversations: Sequence[Conversation]) -> tuple[Conversation, ...]:
    """So that every score reaches as far into the context as the chats do. The others keep their order."""
    sizes = [len(chat.tools) + sum(len(turn.text) for turn in chat.turns) for chat in conversations]
    at = int(np.argmax(sizes)) if sizes else 0
    return (*conversations[at : at + 1], *conversations[:at], *conversations[at + 1 :])


def _whole_windows(tokens: np.ndarray, length: int, asked: int | None, text_name: str) -> np.ndarray:
    available = len(tokens) // length
    if available < (asked or 1):
        remedy = f"--windows {available}" if available else "a smaller --window"
        raise InputError(
            f"Too little text: {text_name} has {len(tokens):,} tokens, fewer than {asked or 1} x {length}. "
            f"Give more text, or {remedy}."
        )
    count = asked or min(available, DEFAULT_WINDOWS)
    if not asked and count < DEFAULT_WINDOWS:
        warn(
            f"{text_name} fills only {count} of {DEFAULT_WINDOWS} windows. More text gives a steadier score."
        )
    return tokens[: count * length].reshape(count, length)
