"""Text to calibrate and score on, and its tokens."""

from __future__ import annotations

import hashlib
import io
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ovbench.system.console import warn
from ovbench.system.errors import InputError
from ovbench.text.conversations import Conversation
from ovbench.text.documents import read_pieces, split_column

if TYPE_CHECKING:
    import numpy as np

WIKITEXT = "wikitext2"
CALIBRATION_CHARACTERS = 16_000_000
_PIECE_CHARACTERS = 500_000
Purpose = Literal["calibration", "scoring"]


class Passage(NamedTuple):
    opening: str  # It is not scored.
    scored: str


@dataclass(frozen=True)
class Text:
    name: str
    content: str  # Its beginning, for a long text.
    sha256: str  # Of all of it.
    conversations: tuple[Conversation, ...] = ()  # The first ones, where it is read as chats.
    notes: tuple[str, ...] = ()  # Of the records that were left out.

    @classmethod
    def of(cls, name: str, pieces: Iterable[str], kept: int) -> Text:
        digest, beginning = hashlib.sha256(), io.StringIO()
        for piece in pieces:
            digest.update(piece.encode())
            beginning.write(piece[: kept - beginning.tell()])
        return cls(name, beginning.getvalue(), digest.hexdigest())


def load_text(reference: str | Path | None, purpose: Purpose, kept: int = CALIBRATION_CHARACTERS) -> Text:
    """Memory holds the first `kept` characters, however long the file is."""
    if reference is None or (isinstance(reference, str) and reference.lower() == WIKITEXT):
        return _wikitext(purpose, kept) or _python_manual(purpose, kept)
    path, column = split_column(reference)
    text = Text.of(path.name, read_pieces(path, column), kept)
    if not text.content.strip():
        raise InputError(f"{path} is empty. Give a file with text for {purpose}.")
    return text


def tokenize(text: Text, tokenizer: Any, vocabulary: int | None) -> np.ndarray:
    """What chats repeat, such as a system prompt, stands once."""
    import numpy as np

    from ovbench.text.chat_tokens import ChatFormat
    from ovbench.text.openings import without_repeats

    if text.conversations:
        chat = ChatFormat(tokenizer)
        parts = [without_repeats(np.concatenate(list(chat.each(text.conversations, chat.tokens))))]
        for note in chat.notes(text.name):
            warn(note)
    else:
        # A tokenizer takes a hundred bytes for each character, so a text goes in pieces, cut between words.
        pieces = re.findall(rf"(?s).{{{_PIECE_CHARACTERS}}}.*?\w(?= \w)|.+", text.content)
        encoded = (
            tokenizer(piece, add_special_tokens=not at, verbose=False) for at, piece in enumerate(pieces)
        )
        parts = [np.array(piece.input_ids, np.int64) for piece in encoded]
    tokens = np.concatenate(parts)
    require_in_vocabulary(tokens, vocabulary)
    return tokens


def require_in_vocabulary(tokens: np.ndarray, vocabulary: int | None) -> None:
    if vocabulary and tokens.max(initial=0) >= vocabulary:
        raise InputError(
            f"The tokenizer gives token {tokens.max()}, but the model has only {vocabulary}. "
            "Use the model's own tokenizer."
        )


def _wikitext(purpose: Purpose, kept: int) -> Text | None:
    from ovbench.system.hub_access import fetch_dataset_file

    split = "validation" if purpose == "calibration" else "test"
    path = fetch_dataset_file("Salesforce/wikitext", f"wikitext-2-raw-v1/{split}-00000-of-00001.parquet")
    if path is None:
        return None
    from pyarrow import parquet

    lines = parquet.read_table(path).column("text").to_pylist()
    # The Hub's copy has a row per line of the raw files, with their blank lines (" \n") emptied.
    return Text.of(f"wikitext2:{split}", (line or " \n" for line in lines), kept)


def _python_manual(purpose: Purpose, kept: int = CALIBRATION_CHARACTERS) -> Text:
    from pydoc_data.topics import topics

    # Topics quote each other, so the halves are disjoint only once repeated paragraphs are gone.
    paragraphs = (part.strip("\n") for name in sorted(topics) for part in topics[name].split("\n\n"))
    unique = list({" ".join(paragraph.split()): paragraph for paragraph in paragraphs}.values())
    middle = len(unique) // 2
    half, part = ("first", unique[:middle]) if purpose == "calibration" else ("second", unique[middle:])
    text = Text.of(f"python-manual:{half}-half", ["\n\n".join(part)], kept)
    flag = "--calibration" if purpose == "calibration" else "--data"
    warn(
        "WikiText-2 cannot be fetched from the Hub, "
        f"so {purpose} uses the prose that ships with Python ({text.name}). {flag} FILE chooses other text."
    )
    return text
