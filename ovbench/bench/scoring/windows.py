"""Cuts the scored text into windows of tokens. Defaults shrink to fit, with a warning."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import numpy as np

from ovbench.artifacts.manifest import TextRecord
from ovbench.bench.scoring.chat_windows import cut_chats
from ovbench.bench.scoring.settings import ChatUse, TextScoring
from ovbench.bench.scoring.text_windows import DEFAULT_WINDOWS, CutText, Passage, cut_passages, cut_text
from ovbench.models.config import context_limit
from ovbench.models.source import Source
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.errors import Cause, InputError
from ovbench.system.model_files import GENERATION_FILE, description_checksums
from ovbench.text import overlap
from ovbench.text.chats import answers_in, calibration_hashes, can_chat, load_chats
from ovbench.text.corpus import CALIBRATION_CHARACTERS, Text, load_text
from ovbench.text.tokenizer import without_torch

DEFAULT_WINDOW = 512
LONGEST_USUAL_CHAT = 8192
_MOST_CHARACTERS_A_TOKEN = 16
_Arguments = ParamSpec("_Arguments")
_Cut = TypeVar("_Cut")


@dataclass(frozen=True, eq=False)
class Windows:
    text: Text
    tokens: np.ndarray
    scored: np.ndarray  # For each token, whether it is.
    scored_bytes: Sequence[int]  # Of each window's text, in UTF-8.
    start_with_bos: bool = False
    notes: tuple[str, ...] = ()
    passages: Sequence[Passage] = ()  # Of plain text.

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """Up to each window's last scored token."""
        return self.scored.shape[1] - self.scored[:, ::-1].argmax(axis=1)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Of each window's scored tokens."""
        return self.scored.sum(axis=1)

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(
            self.tokens.tobytes() + self.scored.tobytes() + self.counts.tobytes()
        ).hexdigest()

    def identity(self) -> object:
        """All that a score takes from them."""
        return [self.digest, self.text.name, self.text.sha256, self.start_with_bos, self.notes]


class _TooLong(InputError):
    """Another tokenizer makes more tokens of a window than its model takes."""


class WindowCutter:
    def __init__(self, options: TextScoring, chats: ChatUse, trust_remote_code: bool) -> None:
        self._options, self._mode, self._trust_remote_code = options, chats.mode, trust_remote_code
        wanted = (options.window or DEFAULT_WINDOW) * (options.windows or DEFAULT_WINDOWS)
        self._chats = load_chats(options.data, chats.mode, "chats", CALIBRATION_CHARACTERS)
        self._text = load_text(options.data, "scoring", wanted * _MOST_CHARACTERS_A_TOKEN + (1 << 16))
        for note in self._chats.notes if self._chats else ():
            warn(note)
        self._cut: dict[tuple[object, ...], Windows] = {}
        self._first: Windows | None = None  # Where all models get the text of the first one's.
        self._shared_limit: int | None = None
        self._to_be_calibrated_on = (
            calibration_hashes(chats.calibration, chats.mode) if self._chats and chats.calibration else set()
        )

    def align(self, sources: Sequence[Source], calibrated_on: Callable[[], list[TextRecord]]) -> Windows:
        """From now on, every model is scored on the text or the chats of these windows, the first one's."""
        self._shared_limit = min(
            filter(None, (context_limit(source.config) for source in sources)), default=None
        )
        while True:
            self._first, self._cut = None, {}
            try:
                for source in sources:
                    windows = self.windows_for(source.checkpoint, source.config, source.name, calibrated_on)
                    self._first = self._first or windows
                assert self._first
                return self._first
            except _TooLong:
                assert self._first
                if self._options.window:
                    raise
                self._shared_limit = self._first.tokens.shape[1] // 2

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
            length = _window_length(self._options.window, self._shared_limit or limit, name)
            longest = self._options.window or min(
                self._shared_limit or limit or LONGEST_USUAL_CHAT, LONGEST_USUAL_CHAT
            )
            has_chats = bool(self._chats) and can_chat(folder, self._mode, name)
            if self._first and self._first.text.conversations:
                self._cut[key] = self._of_same_chats(folder, vocabulary, name, (length, longest), has_chats)
            elif self._first:
                self._cut[key] = self._of_same_text(folder, vocabulary, name, (length, limit))
            elif has_chats:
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

    def _in_child(
        self, cut: Callable[_Arguments, _Cut], *args: _Arguments.args, **kwargs: _Arguments.kwargs
    ) -> _Cut:
        return call_in_child(without_torch(cut, self._trust_remote_code), *args, **kwargs)

    def _of_text(self, folder: Path, vocabulary: int | None, length: int) -> Windows:
        given = (self._text, folder, vocabulary, self._trust_remote_code, length, self._options.windows)
        return self._of_cut(self._in_child(cut_text, *given))

    def _of_cut(self, cut: CutText) -> Windows:
        notes = ("The chats were scored as plain text, for want of a chat template.",) if self._chats else ()
        sizes = [len(passage.scored.encode()) for passage in cut.passages]
        return Windows(self._text, cut.tokens, cut.scored, sizes, cut.start_with_bos, notes, cut.passages)

    def _of_same_text(
        self, folder: Path, vocabulary: int | None, name: str, lengths: tuple[int, int | None]
    ) -> Windows:
        """`lengths` are a window's, and the model's limit."""
        first, (length, limit) = self._first, lengths
        assert first
        with contextlib.suppress(InputError):  # Another tokenizer may not fill as many windows.
            given = (self._text, folder, vocabulary, self._trust_remote_code, length, len(first.tokens))
            if (cut := self._in_child(cut_text, *given)).passages == first.passages:
                return self._of_cut(cut)
        cut = self._in_child(cut_passages, first.passages, folder, vocabulary, self._trust_remote_code)
        if limit and cut.tokens.shape[1] > limit:
            raise _TooLong(
                f"{name} makes {cut.tokens.shape[1]:,} tokens of a window, and takes at most {limit:,}. "
                "Use a smaller --window."
            )
        return self._of_cut(cut)

    def _of_same_chats(
        self, folder: Path, vocabulary: int | None, name: str, lengths: tuple[int, int], has_template: bool
    ) -> Windows:
        first = self._first
        assert first
        if not has_template:
            raise InputError(f"{name} cannot be scored on the same chats. Use --chat off for all the models.")
        given = (first.text, folder, vocabulary, self._trust_remote_code, lengths, (len(first.tokens), 0))
        if missing := len(first.tokens) - len((cut := self._in_child(cut_chats, *given)).tokens):
            raise InputError(
                f"{name} cannot take {missing} of the chats that the first model is scored on. "
                f"{' '.join(cut.notes)} Remove those, or use --chat off."
            )
        notes = tuple(dict.fromkeys([*first.notes, *cut.notes]))
        return Windows(first.text, cut.tokens, cut.scored, cut.scored_bytes, notes=notes)

    def _of_chats(
        self, folder: Path, vocabulary: int | None, lengths: tuple[int, int], *, is_shared: bool
    ) -> Windows:
        asked, part = self._options.windows, self._chats
        if is_shared:
            part = load_chats(self._options.data, self._mode, "held-out-chats", CALIBRATION_CHARACTERS)
        assert part
        enough = (asked, 0) if asked else (DEFAULT_WINDOWS, DEFAULT_WINDOWS * lengths[0])
        cut = self._in_child(cut_chats, part, folder, vocabulary, self._trust_remote_code, lengths, enough)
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
        return Windows(text, cut.tokens, cut.scored, cut.scored_bytes, notes=(*held, *part.notes, *cut.notes))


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
