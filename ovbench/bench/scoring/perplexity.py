"""Scores windows of tokens, each on an empty cache."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ovbench.artifacts.llama.tokenizer import GgufTokenizer
from ovbench.bench.scoring.reference import Reference
from ovbench.bench.scoring.windows import Windows
from ovbench.engines.base import Logits, Scored
from ovbench.system.console import Progress
from ovbench.system.errors import OvbenchError

_ROWS_AT_ONCE = 128
_SAMPLES = 2
_SAMPLE_TOKENS = 16  # Of the prompt, and of what is generated.

Sample = tuple[str, str]  # A prompt, and its continuation.
Measures = dict[str, list[float]]  # For each window, by the field of Quality.


def score_windows(
    model: Scored,
    windows: Windows,
    reference: Reference | None,
    with_samples: bool,
    trust_remote_code: bool,
) -> tuple[Measures, list[Sample], str]:
    """Also sample generations, and the inference precision that ran."""
    progress = Progress(f"Scoring {model.case.short_name}", len(windows.tokens))
    logits_of, precision = model.load_logits()
    measures: Measures = {}
    for index, length in enumerate(windows.lengths):
        window, positions = windows.tokens[index, :length], np.flatnonzero(windows.scored[index]) - 1
        logits = logits_of(window[None])[0]
        if len(logits) != len(window):
            raise OvbenchError(
                "This graph gives only the last token's logits. Score the variant that it came from."
            )
        for name, mean in _window_means(logits, window, positions, reference, index).items():
            measures.setdefault(name, []).append(mean)
        progress.advance()
    samples = _generate(logits_of, windows, _decoder(model.folder, trust_remote_code)) if with_samples else []
    return measures, samples, precision


def _window_means(
    logits: np.ndarray, window: np.ndarray, positions: np.ndarray, reference: Reference | None, index: int
) -> dict[str, float]:
    """Over the `positions`, each of which predicts the token after it."""
    totals: dict[str, float] = {}
    for rows in np.split(positions, range(_ROWS_AT_ONCE, len(positions), _ROWS_AT_ONCE)):
        ours, chosen = _log_softmax(logits[rows]), (np.arange(len(rows)), window[rows + 1])
        terms = {"window_losses": -ours[chosen]}
        if reference:
            theirs = _log_softmax(reference.logits(index, rows))
            terms["reference_losses"] = -theirs[chosen]
            terms["window_divergences"] = np.einsum("tv,tv->t", np.exp(theirs), theirs - ours).clip(min=0)
            terms["window_agreements"] = ours.argmax(axis=1) == theirs.argmax(axis=1)
        for name, values in terms.items():
            totals[name] = totals.get(name, 0.0) + float(values.sum(dtype=np.float64))
    return {name: total / len(positions) for name, total in totals.items()}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float32)
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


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
