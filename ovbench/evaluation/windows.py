"""Cuts the scored text into windows of tokens. Defaults shrink to fit, with a warning."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.errors import InputError
from ovbench.evaluation.settings import TextScoring
from ovbench.models.config import context_limit
from ovbench.runtime.llama.tokenizer import GgufTokenizer
from ovbench.sources.source import TOKENIZER_FILES
from ovbench.sources.text import Text, adds_bos, load_text, load_tokenizer, tokenize
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.files import hash_file

DEFAULT_WINDOW = 512
DEFAULT_WINDOWS = 16
_MOST_CHARACTERS_A_TOKEN = 16


@dataclass(frozen=True, eq=False)
class Windows:
    text: Text
    tokens: np.ndarray
    scored_characters: int  # Roughly.
    start_with_bos: bool


class WindowCutter:
    def __init__(self, options: TextScoring, trust_remote_code: bool) -> None:
        self._options, self._trust_remote_code = options, trust_remote_code
        wanted = (options.window or DEFAULT_WINDOW) * (options.windows or DEFAULT_WINDOWS)
        self._text = load_text(options.data, "scoring", wanted * _MOST_CHARACTERS_A_TOKEN + (1 << 16))
        self._cut: dict[tuple[object, ...], Windows] = {}

    def windows_for(self, folder: Path, config: Mapping[str, Any], name: str) -> Windows:
        """Models with the same tokenizer and limit get the same object. `folder` may be a GGUF file."""
        limit, vocabulary = context_limit(dict(config)), config.get("vocab_size")
        files = (folder / name for name in TOKENIZER_FILES if (folder / name).exists())
        key = (limit, vocabulary, *([folder] if folder.is_file() else map(hash_file, files)))
        if key not in self._cut:
            length = _window_length(self._options.window, limit, name)
            tokens, has_bos = call_in_child(_tokens, self._text, folder, vocabulary, self._trust_remote_code)
            windows = _cut_windows(tokens, length, self._options.windows, self._text.name)
            if has_bos:  # Such a model was trained never to be without it. A first token is not scored.
                windows[:, 0] = tokens[0]
            characters = len(self._text.content) * windows.size // len(tokens)
            self._cut[key] = Windows(self._text, windows, characters, has_bos)
        return self._cut[key]


def _window_length(asked: int | None, limit: int | None, name: str) -> int:
    if limit is None or (asked or DEFAULT_WINDOW) <= limit:
        return asked or DEFAULT_WINDOW
    if asked:
        raise InputError(
            f"--window {asked} is past the limit of {name}, {limit} tokens. Use --window {limit} or less."
        )
    warn(f"{name} takes at most {limit} tokens, so that is the window.")
    return limit


def _cut_windows(tokens: np.ndarray, length: int, asked: int | None, text_name: str) -> np.ndarray:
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


def _tokens(
    text: Text, folder: Path, vocabulary: int | None, trust_remote_code: bool
) -> tuple[np.ndarray, bool]:
    """Also whether the tokenizer puts BOS before a text."""
    if folder.is_file():
        inner = GgufTokenizer(folder)
        return np.array(inner.encode(text.content), np.int64), inner.adds_bos
    tokenizer = load_tokenizer(folder, trust_remote_code)
    return tokenize(text, tokenizer, vocabulary), adds_bos(tokenizer)
