"""Scores consecutive windows: each starts afresh, and predicts all but its first token."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from ovbench.engines.base import Logits, Scored
from ovbench.errors import OvbenchError
from ovbench.evaluation.reference import Reference
from ovbench.results.schema import Sample
from ovbench.runtime.llama.tokenizer import GgufTokenizer
from ovbench.system.console import Progress

_ROWS_AT_ONCE = 128
_SAMPLES = 2
_SAMPLE_TOKENS = 16  # Of the prompt, and of what is generated.

Measures = dict[str, list[float]]  # For each window, by the field of Quality.


def score_windows(
    model: Scored,
    windows: np.ndarray,
    reference: Reference | None,
    with_samples: bool,
    trust_remote_code: bool,
) -> tuple[Measures, list[Sample], str]:
    """Also sample generations, and the inference precision that ran."""
    progress = Progress(f"Scoring {model.case.short_name}", len(windows))
    logits_of, precision = model.load_logits()
    measures: Measures = {}
    for index, window in enumerate(windows):
        logits = logits_of(window[None])[0]
        if len(logits) != len(window):
            raise OvbenchError(
                "This graph gives only the last token's logits. Score the variant that it came from."
            )
        for name, mean in _window_means(logits[:-1], window[1:], reference, index).items():
            measures.setdefault(name, []).append(mean)
        progress.advance()
    samples = _generate(logits_of, windows, _decoder(model.folder, trust_remote_code)) if with_samples else []
    return measures, samples, precision


def _window_means(
    logits: np.ndarray, next_tokens: np.ndarray, reference: Reference | None, index: int
) -> dict[str, float]:
    totals: dict[str, float] = {}
    expected = reference.logits(index, _ROWS_AT_ONCE) if reference else None
    for start in range(0, len(logits), _ROWS_AT_ONCE):
        ours = _log_softmax(logits[start : start + _ROWS_AT_ONCE])
        chosen = (np.arange(len(ours)), next_tokens[start : start + _ROWS_AT_ONCE])
        terms = {"window_losses": -ours[chosen]}
        if expected:
            theirs = _log_softmax(next(expected))
            terms["reference_losses"] = -theirs[chosen]
            terms["window_divergences"] = np.einsum("tv,tv->t", np.exp(theirs), theirs - ours).clip(min=0)
            terms["window_agreements"] = ours.argmax(axis=1) == theirs.argmax(axis=1)
        for name, values in terms.items():
            totals[name] = totals.get(name, 0.0) + float(values.sum(dtype=np.float64))
    return {name: total / len(logits) for name, total in totals.items()}


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float32)
    shifted -= shifted.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _generate(logits_of: Logits, windows: np.ndarray, decode: Callable[[list[int]], str]) -> list[Sample]:
    """Greedy, from the start of the last windows. So few tokens need no cache."""
    length = min(_SAMPLE_TOKENS, windows.shape[1] // 2)
    tokens = windows[-_SAMPLES:, :length]
    for _ in range(length):
        tokens = np.concatenate([tokens, logits_of(tokens)[:, -1:].argmax(axis=-1)], axis=1)
    return [Sample(prompt=decode(row[:length]), text=decode(row[length:])) for row in tokens.tolist()]


def _decoder(folder: Path, trust_remote_code: bool) -> Callable[[list[int]], str]:
    from tokenizers import Tokenizer

    from ovbench.sources.text import load_tokenizer

    if folder.is_file():
        return GgufTokenizer(folder).decode
    quick = folder / "tokenizer.json"  # Importing transformers takes seconds.
    return (
        Tokenizer.from_file(str(quick)) if quick.exists() else load_tokenizer(folder, trust_remote_code)
    ).decode
