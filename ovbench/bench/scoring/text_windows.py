"""Windows of plain text: of one length, or of the very text of another model's windows."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.system.console import warn
from ovbench.system.errors import InputError
from ovbench.text.corpus import Text, require_in_vocabulary, tokenize
from ovbench.text.tokenizer import adds_bos, load_tokenizer, text_of

DEFAULT_WINDOWS = 16


class Passage(NamedTuple):
    opening: str  # Of a window's first token, which is not scored.
    scored: str


class CutText(NamedTuple):
    tokens: np.ndarray  # Filled up with zeros.
    scored: np.ndarray
    passages: list[Passage]
    start_with_bos: bool


def cut_text(
    text: Text, folder: Path, vocabulary: int | None, trust_remote_code: bool, length: int, asked: int | None
) -> CutText:
    """`folder` may be a GGUF file."""
    decode: Callable[[list[int]], str]
    if folder.is_file():
        inner = GgufTokenizer(folder)
        tokens, has_bos, decode = np.array(inner.encode(text.content), np.int64), inner.adds_bos, inner.decode
    else:
        tokenizer = load_tokenizer(folder, trust_remote_code)
        tokens, has_bos = tokenize(text, tokenizer, vocabulary), adds_bos(tokenizer)
        decode = functools.partial(text_of, tokenizer=tokenizer)
    windows = _whole_windows(tokens, length, asked, text.name)
    if has_bos:  # Such a model was trained never to be without it.
        windows[:, 0] = tokens[0]
    passages = [Passage(decode(window[:1]), decode(window[1:])) for window in windows.tolist()]
    return CutText(windows, np.tile(np.arange(length) > 0, (len(windows), 1)), passages, has_bos)


def cut_passages(
    passages: Sequence[Passage], folder: Path, vocabulary: int | None, trust_remote_code: bool
) -> CutText:
    tokenizer = load_tokenizer(folder, trust_remote_code)
    has_bos = adds_bos(tokenizer)

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    openings = [
        [tokenizer.bos_token_id] * has_bos + encode(opening) or encode("\n") for opening, _ in passages
    ]
    rows = [opening + encode(passage.scored) for opening, passage in zip(openings, passages, strict=True)]
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
    scored = np.zeros(tokens.shape, bool)
    for index, (opening, row) in enumerate(zip(openings, rows, strict=True)):
        tokens[index, : len(row)], scored[index, len(opening) : len(row)] = row, True
    require_in_vocabulary(tokens, vocabulary)
    return CutText(tokens, scored, list(passages), has_bos)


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
