"""Chooses the scored text's windows for each model. Defaults shrink to fit, with a warning."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.artifacts.llama.gguf_file import gguf_folders, read_record
from ovbench.artifacts.manifest import TextRecord, read_manifest
from ovbench.artifacts.variant import variant_folders
from ovbench.bench.scoring.cutting import (
    DEFAULT_WINDOWS,
    Cut,
    Reader,
    Window,
    cut_chats,
    cut_samples,
    cut_text,
    longest_first,
)
from ovbench.bench.scoring.settings import ChatUse, TextScoring
from ovbench.models.config import context_limit
from ovbench.models.source import Source
from ovbench.system.child import call_in_child
from ovbench.system.console import warn
from ovbench.system.errors import Cause, InputError
from ovbench.system.files import hash_json
from ovbench.system.model_files import GENERATION_FILE, description_checksums
from ovbench.text import builtin, overlap
from ovbench.text.chats import answers_in, calibration_hashes, can_chat, has_template, load_chats
from ovbench.text.conversations import Conversation
from ovbench.text.corpus import CALIBRATION_CHARACTERS, Passage, Text, load_text
from ovbench.text.tokenizer import without_torch

DEFAULT_WINDOW = 512
_LONGEST_CHAT = 32768  # For a model that names no limit.
_MOST_CHARACTERS_A_TOKEN = 16


@dataclass(frozen=True, eq=False)
class Windows:
    text: Text
    cut: Cut
    length: int  # That none is past.
    kinds: Sequence[str] = ()  # Of each one's text, where there are several.

    def __len__(self) -> int:
        return len(self.cut.windows)

    def __getitem__(self, index: int) -> Window:
        return self.cut.windows[index]

    @property
    def samples(self) -> list[builtin.Sample]:
        return [window.sample for window in self.cut.windows]

    @property
    def longest(self) -> int:
        return max(len(window.tokens) for window in self.cut.windows)

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """Of each window's scored tokens."""
        return np.array([window.scored.sum() for window in self.cut.windows])

    @functools.cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(self.counts.tobytes())
        for window in self.cut.windows:
            digest.update(window.tokens.tobytes() + window.scored.tobytes())
        return digest.hexdigest()

    def identity(self) -> object:
        """All that a score takes from them."""
        return [self.digest, self.text.name, self.text.sha256, self.length, self.cut[1:]]

    def score_the_same_tokens(self, other: "Windows") -> bool:
        """Also after other prompts."""
        return len(self) == len(other) and all(
            np.array_equal(ours.tokens[ours.scored], theirs.tokens[theirs.scored])
            for ours, theirs in zip(self.cut.windows, other.cut.windows, strict=True)
        )


class _TooLong(InputError):
    """Another tokenizer makes more tokens of a window than its model takes."""


class WindowCutter:
    def __init__(self, options: TextScoring, chats: ChatUse, trust_remote_code: bool) -> None:
        self._options, self._mode, self._trust_remote_code = options, chats.mode, trust_remote_code
        self._chats = self._text = None
        if not builtin.is_builtin(options.data):
            wanted = (options.window or DEFAULT_WINDOW) * (options.windows or DEFAULT_WINDOWS)
            self._chats = load_chats(options.data, chats.mode, "chats", CALIBRATION_CHARACTERS)
            self._text = load_text(options.data, "scoring", wanted * _MOST_CHARACTERS_A_TOKEN + (1 << 16))
        elif (options.windows or 0) > builtin.SAMPLES_OF_A_KIND:
            warn(
                f"The built-in text has {builtin.SAMPLES_OF_A_KIND} windows of each kind. --data gives more."
            )
        for note in self._chats.notes if self._chats else ():
            warn(note)
        # Chats that a variant in any of these was calibrated on are scored for none.
        self.model_folders: set[Path] = set()
        self._cut: dict[tuple[object, ...], Windows] = {}
        self._first: Windows | None = None  # Where all models get the text of the first one's.
        self._shared_limit: int | None = None
        self._to_be_calibrated_on = (
            calibration_hashes(chats.calibration, chats.mode) if self._chats and chats.calibration else set()
        )

    def align(self, sources: Sequence[Source]) -> None:
        """From now on, every model is scored on the text or the chats of the first one's windows."""
        self._shared_limit = min(
            filter(None, (context_limit(source.config) for source in sources)), default=None
        )
        while True:
            self._first, self._cut = None, {}
            try:
                for source in sources:
                    windows = self.of_source(source)
                    self._first = self._first or windows
                return
            except _TooLong:
                assert self._first
                if self._options.window:
                    raise
                self._shared_limit = self._first.length // 2

    def of_source(self, source: Source, like: Windows | None = None) -> Windows:
        """With `like`, of the very text that another tokenizer or template has cut."""
        if like and like.text.conversations and not has_template(source.checkpoint):
            return like  # The variant was given a template, which is then all that there is.
        own = self._cut.get(self._key(source.checkpoint, source.config, ())) if like else None
        if like and own and own.identity() == like.identity():
            return own
        return self.windows_for(source.checkpoint, source.config, source.name, (), like)

    def windows_for(
        self,
        folder: Path,
        config: Mapping[str, Any],
        name: str,
        model_folders: Iterable[Path],
        like: Windows | None = None,
    ) -> Windows:
        """Models with the same tokenizer and limit get the same object. `folder` may be a GGUF file."""
        key = (*self._key(folder, config, model_folders), *([like.digest] if like else []))
        if key not in self._cut:
            limit, like = context_limit(dict(config)), like or self._first
            reader = Reader(folder, config.get("vocab_size"), self._trust_remote_code)
            length = _window_length(self._options.window, self._shared_limit or limit, name)
            longest = self._options.window or self._shared_limit or limit or _LONGEST_CHAT
            if not self._text:
                self._cut[key] = self._of_builtin(reader, length, like)
            elif like and like.text.conversations:
                self._cut[key] = self._of_same_chats(reader, name, longest, like)
            elif like:
                self._cut[key] = self._of_same_text(reader, name, limit, like)
            elif self._chats and can_chat(folder, self._mode, name):
                self._cut[key] = self._of_chats(reader, (length, longest), is_shared=bool(key[0]))
            else:
                self._cut[key] = self._of_text(
                    self._in_child(cut_text, reader, self._text, length, self._options.windows), length
                )
        return self._cut[key]

    def _key(
        self, folder: Path, config: Mapping[str, Any], model_folders: Iterable[Path]
    ) -> tuple[object, ...]:
        is_shared = bool(self._chats) and self._is_calibrated_on(
            _calibrations({*model_folders, *self.model_folders})
        )
        files = {"": str(folder)} if folder.is_file() else description_checksums(folder)
        reading = (file for file in files.items() if file[0] != GENERATION_FILE)
        return is_shared, context_limit(dict(config)), config.get("vocab_size"), *reading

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

    def _in_child(self, cut: Callable[..., Cut], *given: object) -> Cut:
        return call_in_child(without_torch(cut, self._trust_remote_code), *given)

    def _of_builtin(self, reader: Reader, length: int, like: Windows | None) -> Windows:
        kinds = {
            kind: samples[: self._options.windows] for kind, samples in builtin.builtin_samples().items()
        }
        kinds |= {"long code": builtin.long_samples(length)} if length > DEFAULT_WINDOW else {}
        samples = [sample for of_kind in kinds.values() for sample in of_kind]
        said = (sample.scored if isinstance(sample, Passage) else answers_in([sample]) for sample in samples)
        text = Text(builtin.BUILTIN, content := "\n".join(said), hash_json(content))
        chats = self._mode != "off" and has_template(reader.folder)
        cut = self._in_child(cut_samples, reader, samples, length, chats)
        # Another tokenizer cuts a long passage at another place.
        pairs = zip(samples, like.samples, strict=True) if like else ()
        alike = [theirs if isinstance(whole, Passage) else whole for whole, theirs in pairs]
        if any(
            isinstance(sample, Passage) and sample != window.sample
            for sample, window in zip(alike, cut.windows, strict=False)
        ):
            cut = self._in_child(cut_samples, reader, alike, length, chats)
        return Windows(text, cut, length, [kind for kind, of_kind in kinds.items() for _ in of_kind])

    def _of_text(self, cut: Cut, length: int) -> Windows:
        assert self._text
        notes = ("The chats were scored as plain text, for want of a chat template.",) if self._chats else ()
        return Windows(self._text, cut._replace(notes=notes), length)

    def _of_same_text(self, reader: Reader, name: str, limit: int | None, like: Windows) -> Windows:
        with contextlib.suppress(InputError):  # Another tokenizer may not fill as many windows.
            windows = self._of_text(
                self._in_child(cut_text, reader, self._text, like.length, len(like)), like.length
            )
            if windows.samples == like.samples:
                return windows
        cut = self._in_child(cut_samples, reader, like.samples, None, False)
        length = max(len(window.tokens) for window in cut.windows)
        if limit and length > limit:
            raise _TooLong(
                f"{name} makes {length:,} tokens of a window, and takes at most {limit:,}. "
                "Use a smaller --window."
            )
        return self._of_text(cut, length)

    def _of_same_chats(self, reader: Reader, name: str, longest: int, like: Windows) -> Windows:
        if not has_template(reader.folder):
            raise InputError(f"{name} cannot be scored on the same chats. Use --chat off for all the models.")
        cut = self._in_child(cut_chats, reader, like.text, longest, (len(like), 0))
        if missing := len(like) - len(cut.windows):
            raise InputError(
                f"{name} cannot take {missing} of the chats that the first model is scored on. "
                f"{' '.join(cut.notes)} Remove those, or use --chat off."
            )
        notes = tuple(dict.fromkeys([*like.cut.notes, *cut.notes]))
        return Windows(like.text, cut._replace(notes=notes), _chat_window(cut, DEFAULT_WINDOW, longest))

    def _of_chats(self, reader: Reader, lengths: tuple[int, int], *, is_shared: bool) -> Windows:
        """`lengths` are a usual window's, and the most for a chat."""
        asked, part, (usual, longest) = self._options.windows, self._chats, lengths
        if is_shared:
            part = load_chats(self._options.data, self._mode, "held-out-chats", CALIBRATION_CHARACTERS)
        assert part
        enough = (asked, 0) if asked else (DEFAULT_WINDOWS, DEFAULT_WINDOWS * min(usual, DEFAULT_WINDOW))
        part = part if asked else replace(part, conversations=longest_first(part.conversations))
        cut = self._in_child(cut_chats, reader, part, longest, enough)
        if (count := len(cut.windows)) < (asked or 1):
            answers = [turn for chat in part.conversations for turn in chat.turns if turn.is_answer]
            are_calls = answers and all(turn.calls for turn in answers)
            remedies = [f"--windows {count}"] * bool(count) + [f"--window {cut.needed}"] * bool(cut.needed)
            raise InputError(
                f"Too few chats: {part.name} has {count} with an answer in its first {longest:,} tokens."
                + " Its answers are only tool calls, which are scored like text." * bool(are_calls)
                + f" Give {', or '.join(['more', *remedies])}."
            )
        held = ["The file also serves for calibration, so only its held-out chats are scored."] * is_shared
        chats = tuple(window.sample for window in cut.windows if isinstance(window.sample, Conversation))
        return Windows(
            replace(part, content=answers_in(chats), conversations=chats),
            cut._replace(notes=(*held, *part.notes, *cut.notes)),
            _chat_window(cut, usual, longest),
        )


def _chat_window(cut: Cut, step: int, longest: int) -> int:
    return min(longest, step * -(-max(len(window.tokens) for window in cut.windows) // step))


def _calibrations(model_folders: Iterable[Path]) -> list[TextRecord]:
    """Of all the models' variants and GGUF files, so that each is scored on the same chats."""
    texts = []
    for model_folder in model_folders:
        for folder in (*variant_folders(model_folder), *gguf_folders(model_folder)):
            with contextlib.suppress(InputError):
                made = read_manifest(folder) or read_record(folder)
                texts += [made.calibration] if made and made.calibration else []
    return texts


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
