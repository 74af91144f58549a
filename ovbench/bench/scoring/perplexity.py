"""Scores windows of tokens, each on an empty cache."""

import functools
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.bench.scoring.reference import Reference, ReferenceLogits
from ovbench.bench.scoring.stages import Means, is_settled
from ovbench.bench.scoring.windows import Windows
from ovbench.engines.base import Logits, Scored
from ovbench.system.console import Progress
from ovbench.system.errors import OvbenchError
from ovbench.system.machine import usable_cpus

_ROWS_AT_ONCE, _CACHED_LOGITS = 256, 1 << 18
_SAMPLES = 2
_SAMPLE_TOKENS = 16  # Of the prompt, and of what is generated.

Sample = tuple[str, str]  # A prompt, and its continuation.


def score_windows(
    model: Scored,
    windows: Windows,
    stages: Sequence[range],
    scored: dict[int, Means],
    limit: float,
    reference: Reference | None,
    with_samples: bool,
    trust_remote_code: bool,
) -> tuple[dict[int, Means], list[Sample], str]:
    """Adds to `scored`, until a stage settles it. Also gives samples, and the precision that ran."""
    progress = Progress(f"Scoring {model.case.short_name}", len(stages[-1]) - len(scored))
    logits_of, precision = model.load_logits()
    theirs = reference.open() if reference else None
    for stage in stages:
        for index in (index for index in stage if index not in scored):
            window = windows.tokens[index, : windows.lengths[index]]
            logits = logits_of(window[None])[0]
            if len(logits) != len(window):
                raise OvbenchError(
                    "This graph gives only the last token's logits. Score the variant that it came from."
                )
            scored[index] = _window_means(windows, index, logits.__getitem__, theirs)
            progress.advance()
        if stage is stages[-1] or is_settled(scored, windows.counts, limit):
            break
    samples = _generate(logits_of, windows, _decoder(model.folder, trust_remote_code)) if with_samples else []
    return scored, samples, precision


def losses_of(reference: Reference) -> list[float]:
    """The source's own, for each window."""
    logits, windows = reference.open(), reference.windows
    return [
        _window_means(windows, index, functools.partial(logits, index), None)["window_losses"]
        for index in range(len(windows.tokens))
    ]


def _window_means(
    windows: Windows,
    index: int,
    logits: Callable[[np.ndarray], np.ndarray],
    reference: ReferenceLogits | None,
) -> Means:
    """Over the positions that predict a scored token."""
    positions, totals = np.flatnonzero(windows.scored[index]) - 1, dict[str, float]()
    with ThreadPoolExecutor(usable_cpus()) as pool:
        for rows in np.split(positions, range(_ROWS_AT_ONCE, len(positions), _ROWS_AT_ONCE)):
            sides = [logits(rows), *([reference(index, rows)] if reference else [])]
            pieces = min(len(rows), -(-sides[0].size // _CACHED_LOGITS))
            parts = (np.array_split(array, pieces) for array in (windows.tokens[index, rows + 1], *sides))
            for name, values in itertools.chain(*pool.map(_terms, *parts)):
                totals[name] = totals.get(name, 0.0) + float(values.sum(dtype=np.float64))
    return {name: total / len(positions) for name, total in totals.items()}


def _terms(
    tokens: np.ndarray, ours: np.ndarray, theirs: np.ndarray | None = None
) -> list[tuple[str, np.ndarray]]:
    chosen, (ours, _) = (np.arange(len(tokens)), tokens), _log_softmax(ours)
    if theirs is None:
        return [("window_losses", -ours[chosen])]
    theirs, chances = _log_softmax(theirs)
    return [
        ("window_losses", -ours[chosen]),
        ("reference_losses", -theirs[chosen]),
        ("window_divergences", np.einsum("tv,tv->t", chances, theirs - ours).clip(min=0)),
        ("window_agreements", ours.argmax(axis=1) == theirs.argmax(axis=1)),
    ]


def _log_softmax(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Also the softmax."""
    shifted = np.subtract(logits, logits.max(axis=1, keepdims=True), dtype=np.float32)
    chances = np.exp(shifted)
    total = chances.sum(axis=1, keepdims=True)
    shifted -= np.log(total)
    chances /= total
    return shifted, chances


def _generate(logits_of: Logits, windows: Windows, decode: Callable[[list[int]], str]) -> list[Sample]:
    """Greedy, from the start of the last windows, or the last chat's question, without a cache."""
    count = min(_SAMPLE_TOKENS, windows.tokens.shape[1] // 2)
    tokens = windows.tokens[-_SAMPLES:, :count]
    if windows.text.conversations:
        tokens = windows.tokens[-1:, : windows.scored[-1].argmax()]
        count = min(count, windows.tokens.shape[1] - tokens.shape[1])
    for _ in range(count):
        tokens = np.concatenate([tokens, logits_of(tokens)[:, -1:].argmax(axis=-1)], axis=1)
    return [(decode(row[-3 * count : -count]), decode(row[-count:])) for row in tokens.tolist()]


def _decoder(folder: Path, trust_remote_code: bool) -> Callable[[list[int]], str]:
    from tokenizers import Tokenizer

    from ovbench.text.tokenizer import load_tokenizer

    if folder.is_file():
        return GgufTokenizer(folder).decode
    quick = folder / "tokenizer.json"  # Importing transformers takes seconds.
    return (
        Tokenizer.from_file(str(quick)) if quick.exists() else load_tokenizer(folder, trust_remote_code)
    ).decode
