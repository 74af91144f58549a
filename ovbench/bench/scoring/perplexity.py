"""Scores windows of tokens through a model's cache. Its functions are called in a child process."""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.bench.scoring.cutting import Window
from ovbench.bench.scoring.reference import Reference
from ovbench.bench.scoring.stages import is_settled
from ovbench.bench.scoring.windows import Windows
from ovbench.engines.base import Scored
from ovbench.engines.decoding import PIECE_TOKENS, CachedModel
from ovbench.results.schema import Quality
from ovbench.system.console import Progress
from ovbench.system.errors import OvbenchError
from ovbench.system.machine import usable_cpus

_CACHED_LOGITS = 1 << 18
_LARGEST_LOSS = 700.0  # Beyond this, the exponential is no float.
_FIRST_RANGE = 32  # Of positions. Each further one ends at twice as many.
_SAMPLES, _SAMPLE_TOKENS = 2, 16  # Of the prompt, and of what is generated.

Terms = dict[str, np.ndarray]  # For each scored token of a window, by the field of Quality.
Sample = tuple[str, str]  # A prompt, and its continuation.


@dataclass
class Tally:
    """A score as far as it has got."""

    windows: Windows
    limits: Mapping[str, float | None]  # By the fields of Quality.
    terms: dict[int, Terms] = field(default_factory=dict)
    precision: str = ""  # The one that ran.
    samples: list[Sample] = field(default_factory=list)

    def quality(self) -> Quality:
        windows, scored = self.windows, sorted(self.terms)
        means: dict[str, Any] = {
            name: [float(self.terms[at][name].mean(dtype=np.float64)) for at in scored]
            for name in self.terms[0]
        }
        counts = windows.counts[scored].tolist()
        loss = statistics.fmean(means["window_losses"], counts)
        if not (loss < _LARGEST_LOSS and all(map(math.isfinite, itertools.chain(*means.values())))):
            raise OvbenchError("Its logits are not finite. Rebuild it with a milder recipe.")
        return Quality(
            perplexity=math.exp(loss),
            text=windows.text.name,
            text_sha256=windows.text.sha256,
            window=windows.length,
            windows_start_with_bos=windows.cut.start_with_bos,
            answer_tokens=counts if windows.text.conversations else [],
            window_tokens=counts,
            window_bytes=[windows[at].scored_bytes for at in scored],
            window_kinds=[windows.kinds[at] for at in scored if windows.kinds],
            planned_windows=len(windows) if len(scored) < len(windows) else None,
            kl_by_position=self._by_position() if "window_divergences" in means else [],
            **means | dict(self.limits),
        )

    def _by_position(self) -> list[dict[str, float]]:
        """A range has the tokens after the end of the one before."""
        places = np.concatenate([np.flatnonzero(self.windows[at].scored) + 1 for at in self.terms])
        values = np.concatenate([terms["window_divergences"] for terms in self.terms.values()])
        ends = np.minimum(np.maximum(_FIRST_RANGE, 2 ** np.ceil(np.log2(places))), places.max())
        return [
            {"up_to": int(end), "kl_divergence": float(part.mean(dtype=np.float64)), "tokens": len(part)}
            for end in np.unique(ends)
            for part in [values[ends == end]]
        ]


def score_windows(
    model: Scored,
    tally: Tally,
    stages: Sequence[Sequence[int]],
    reference: Reference | None,
    with_samples: bool,
    trust_remote_code: bool,
) -> Tally:
    """Adds to it, until a stage settles it."""
    windows = tally.windows
    progress = Progress(f"Scoring {model.case.short_name}", len(stages[-1]) - len(tally.terms))
    loaded, theirs = model.load(), reference.open() if reference else None
    tally.precision = loaded.precision
    for stage in stages:
        # In this order, those that begin alike follow each other.
        for index in sorted(set(stage) - set(tally.terms), key=lambda index: windows[index].tokens.tobytes()):
            pieces = (
                (rows, logits, *([theirs(index, rows)] if theirs else []))
                for rows, logits in _scored_logits(loaded, windows[index])
            )
            tally.terms[index] = _window_terms(windows[index], pieces)
            progress.advance()
        if stage is stages[-1] or is_settled(tally.quality()):
            break
    if with_samples:
        tally.samples = _generate(loaded, windows, _decoder(model.folder, trust_remote_code))
    return tally


def losses_of(reference: Reference) -> list[float]:
    """The source's own, for each window."""
    logits, windows, losses = reference.open(), reference.windows, []
    for index, count in enumerate(windows.counts):
        parts = (slice(start, start + PIECE_TOKENS) for start in range(0, count, PIECE_TOKENS))
        terms = _window_terms(windows[index], ((rows, logits(index, rows)) for rows in parts))
        losses.append(float(terms["window_losses"].mean(dtype=np.float64)))
    return losses


def _scored_logits(model: CachedModel, window: Window) -> Iterator[tuple[slice, np.ndarray]]:
    """Those that predict a scored token, each piece with its place among them."""
    predicts, done = np.append(window.scored[1:], False), 0
    for first, logits in model.logits(window.tokens, int(predicts.argmax())):
        if (rows := np.flatnonzero(predicts[first : first + len(logits)])).size:
            is_whole = rows[-1] + 1 == len(rows)  # Then no copy is needed.
            yield slice(done, done := done + len(rows)), logits[: len(rows)] if is_whole else logits[rows]


def _window_terms(window: Window, pieces: Iterator[tuple[Any, ...]]) -> Terms:
    """A piece has its rows among the scored tokens, the model's logits, and perhaps the source's."""
    targets, found = window.tokens[window.scored], list[Terms]()
    with ThreadPoolExecutor(usable_cpus()) as pool:
        for rows, *sides in pieces:
            count = min(len(sides[0]), -(-sides[0].size // _CACHED_LOGITS))
            found += pool.map(_terms, *(np.array_split(array, count) for array in (targets[rows], *sides)))
    return {name: np.concatenate([terms[name] for terms in found]) for name in found[0]}


def _terms(tokens: np.ndarray, ours: np.ndarray, theirs: np.ndarray | None = None) -> Terms:
    chosen, (ours, _) = (np.arange(len(tokens)), tokens), _log_softmax(ours)
    if theirs is None:
        return {"window_losses": -ours[chosen]}
    theirs, chances = _log_softmax(theirs)
    return {
        "window_losses": -ours[chosen],
        "reference_losses": -theirs[chosen],
        "window_divergences": np.einsum("tv,tv->t", chances, theirs - ours).clip(min=0),
        "window_agreements": ours.argmax(axis=1) == theirs.argmax(axis=1),
    }


def _log_softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also the softmax."""
    shifted = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float32)
    chances = np.exp(shifted)
    total = chances.sum(axis=1, keepdims=True)
    shifted -= np.log(total)
    chances /= total
    return shifted, chances


def _generate(model: CachedModel, windows: Windows, decode: Callable[[list[int]], str]) -> list[Sample]:
    """Greedy, from the start of the last windows, or the last chat's question."""
    samples = []
    for window in windows.cut.windows[-1 if windows.text.conversations else -_SAMPLES :]:
        count = min(_SAMPLE_TOKENS, windows.length // 2)
        prompt = window.tokens[: window.scored.argmax() if windows.text.conversations else count]
        answer = model.greedy(prompt, min(count, windows.length - len(prompt)))
        samples.append((decode(prompt[-2 * count :].tolist()), decode(answer)))
    return samples


def _decoder(folder: Path, trust_remote_code: bool) -> Callable[[list[int]], str]:
    from tokenizers import Tokenizer

    from ovbench.text.tokenizer import load_tokenizer

    if folder.is_file():
        return GgufTokenizer(folder).decode
    quick = folder / "tokenizer.json"  # Importing transformers takes seconds.
    return (
        Tokenizer.from_file(str(quick)) if quick.exists() else load_tokenizer(folder, trust_remote_code)
    ).decode
