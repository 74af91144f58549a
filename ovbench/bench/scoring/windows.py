"""Cuts the scored text into windows of tokens. Defaults shrink to fit, with a warning."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.artifacts.manifest import TextRecord
from ovbench.bench.scoring.chat_windows import cut_chats
from ovbench.bench.scoring.settings import ChatUse, TextScoring
from ovbench.models.config import context_limit
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.errors import Cause, InputError
from ovbench.system.model_files import GENERATION_FILE, description_checksums
from ovbench.text import overlap
from ovbench.text.chats import answers_in, calibration_hashes, can_chat, load_chats
from ovbench.text.corpus import CALIBRATION_CHARACTERS, Text, load_text, tokenize
from ovbench.text.tokenizer import adds_bos, load_tokenizer

DEFAULT_WINDOW = 512
DEFAULT_WINDOWS = 16
LONGEST_USUAL_CHAT = 8192
_MOST_CHARACTERS_A_TOKEN = 16


@dataclass(frozen=True, eq=False)
class Windows:
    text: Text
    tokens: np.ndarray
    scored: np.ndarray  # For each token, whether it is.
    scored_characters: int  # Roughly.
    start_with_bos: bool = False
    notes: tuple[str, ...] = ()

    @property
    def lengths(self) -> np.ndarray:
        """Up to each window's last scored token."""
        return self.scored.shape[1] - self.scored[:, ::-1].argmax(axis=1)

    def identity(self) -> object:
        """All that a score takes from them."""
        content = hashlib.sha256(self.tokens.tobytes() + self.scored.tobytes()).hexdigest()
        return [content, self.tokens.shape, self.text.name, self.text.sha256, self.start_with_bos, self.notes]


class WindowCutter:
    def __init__(self, options: TextScoring, chats: ChatUse, trust_remote_code: bool) -> None:
        self._options, self._mode, self._trust_remote_code = options, chats.mode, trust_remote_code
        wanted = (options.window or DEFAULT_WINDOW) * (options.windows or DEFAULT_WINDOWS)
        self._chats = load_chats(options.data, chats.mode, "chats", CALIBRATION_CHARACTERS)
        self._text = load_text(options.data, "scoring", wanted * _MOST_CHARACTERS_A_TOKEN + (1 << 16))
        for note in self._chats.notes if self._chats else ():
            warn(note)
        self._cut: dict[tuple[object, ...], Windows] = {}
        self._to_be_calibrated_on = (
            calibration_hashes(chats.calibration, chats.mode) if self._chats and chats.calibration else set()
        )

    def windows_for(
        self,
        folder: Path,
        config: Mapping[str, Any],
        name: str,
        calibrated_on: Callable[[], list[TextRecord]],
    ) -> Windows:
        """Models with the same tokenizer and limit get the same object. `folder` may be a GGUF file."""
        limit, vocabulary = context_limit(dict(config)), config.get("vocab_size")
        is_shared = bool(self._chats) and self._is_calibrated_on(calibrated_on())
        files = {"": str(folder)} if folder.is_file() else description_checksums(folder)
        key = (limit, vocabulary, is_shared, *(file for file in files.items() if file[0] != GENERATION_FILE))
        if key not in self._cut:
            length = _window_length(self._options.window, limit, name)
            if self._chats and can_chat(folder, self._mode, name):
                longest = self._options.window or min(limit or LONGEST_USUAL_CHAT, LONGEST_USUAL_CHAT)
                self._cut[key] = self._of_chats(folder, vocabulary, (length, longest), is_shared=is_shared)
            else:
                self._cut[key] = self._of_text(folder, vocabulary, length)
        return self._cut[key]

    def _is_calibrated_on(self, texts: Sequence[TextRecord]) -> bool:
        """Also on an earlier state of the file, or on another file with some of the same chats."""
        assert self._chats
        return self._calibration_hash in self._to_be_calibrated_on | {text.sha256 for text in texts} or any(
            overlap.shares_any(text.sketch, self._chats.content) for text in texts if text.is_chats
        )

    @functools.cached_property
    def _calibration_hash(self) -> str | None:
        part = load_chats(self._options.data, self._mode, "calibration-chats", 0)
        return part.sha256 if part else None

    def _of_text(self, folder: Path, vocabulary: int | None, length: int) -> Windows:
        tokens, has_bos = call_in_child(_tokens, self._text, folder, vocabulary, self._trust_remote_code)
        windows = _cut_windows(tokens, length, self._options.windows, self._text.name)
        if has_bos:  # Such a model was trained never to be without it. A first token is not scored.
            windows[:, 0] = tokens[0]
        scored = np.tile(np.arange(length) > 0, (len(windows), 1))
        characters = len(self._text.content) * windows.size // len(tokens)
        notes = ("The chats were scored as plain text, for want of a chat template.",) if self._chats else ()
        return Windows(self._text, windows, scored, characters, has_bos, notes)

    def _of_chats(
        self, folder: Path, vocabulary: int | None, lengths: tuple[int, int], *, is_shared: bool
    ) -> Windows:
        asked, part = self._options.windows, self._chats
        if is_shared:
            part = load_chats(self._options.data, self._mode, "held-out-chats", CALIBRATION_CHARACTERS)
        assert part
        enough = (asked, 0) if asked else (DEFAULT_WINDOWS, DEFAULT_WINDOWS * lengths[0])
        cut = call_in_child(cut_chats, part, folder, vocabulary, self._trust_remote_code, lengths, enough)
        if (count := len(cut.tokens)) < (asked or 1):
            answers = [turn for chat in part.conversations for turn in chat.turns if turn.is_answer]
            are_calls = answers and all(turn.calls for turn in answers)
            remedies = [f"--windows {count}"] * bool(count) + [f"--window {cut.needed}"] * bool(cut.needed)
            raise InputError(
                f"Too few chats: {part.name} has {count} with an answer in its first {lengths[1]:,} tokens."
                + " Its answers are only tool calls, which are scored like text." * bool(are_calls)
                + f" Give {', or '.join(['more', *remedies])}."
            )
        held = ["The file also serves for calibration, so only its held-out chats are scored."] * is_shared
        text = replace(part, content=answers_in(cut.conversations), conversations=cut.conversations)
        return Windows(
            text, cut.tokens, cut.scored, len(text.content), notes=(*held, *part.notes, *cut.notes)
        )


def _window_length(asked: int | None, limit: int | None, name: str) -> int:
    if limit is None or (asked or DEFAULT_WINDOW) <= limit:
        return asked or DEFAULT_WINDOW
    if asked:
        raise InputError(
            f"--window {asked} is past the limit of {name}, {limit} tokens. Use --window {limit} or less.",
            Cause.BAD_SHAPE,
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
