"""Scores variants on one text, each in a child process."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ovbench.child import call_in_child
from ovbench.console import warn
from ovbench.errors import InputError, OvbenchError
from ovbench.files import hash_file
from ovbench.kernels.build import KernelUnavailable
from ovbench.machine import this_machine
from ovbench.options import EvalOptions
from ovbench.results.schema import Case, Quality
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.ir import IR
from ovbench.runtime.runnable import Runnable, kernels_for
from ovbench.runtime.variant import Variant
from ovbench.sources.config import context_limit
from ovbench.sources.source import TOKENIZER_FILES
from ovbench.sources.text import Text, load_tokenizer, tokenize

DEFAULT_WINDOW = 512
DEFAULT_WINDOWS = 16
_LARGEST_LOSS = 700.0  # Beyond this, the exponential is no float.


@dataclass(frozen=True)
class Scoring:
    """A variant with its windows of tokens, ready to be scored."""

    variant: Variant
    text: Text
    windows: np.ndarray


def prepare_scoring(variants: Sequence[Variant], text: Text, options: EvalOptions) -> list[Scoring]:
    """Finds every problem with the text before any long work. Defaults shrink to fit, with a warning."""
    shared: dict[tuple[object, ...], np.ndarray] = {}
    prepared = []
    for variant in variants:
        if (
            variant.manifest
            and variant.manifest.calibration
            and variant.manifest.calibration.sha256 == text.sha256
        ):
            warn(
                f"{variant.name} was calibrated on the text that it is scored on, which flatters it. Use "
                "other --data."
            )
        limit, vocabulary = context_limit(variant.config), variant.vocabulary
        key = (
            limit,
            vocabulary,
            *(hash_file(path) for name in TOKENIZER_FILES if (path := variant.folder / name).exists()),
        )
        if key not in shared:
            length = _window_length(options.window, limit, variant.name)
            tokens = call_in_child(_tokens, text, variant.folder, vocabulary, options.trust_remote_code)
            shared[key] = _cut_windows(tokens, length, options.windows, text.name)
        prepared.append(Scoring(variant, text, shared[key]))
    return prepared


def score_all(
    scorings: Sequence[Scoring], folder: RunFolder, options: EvalOptions, inference_precision: str = "f32"
) -> list[Record]:
    return [
        _score(scoring, kernel, folder, options, inference_precision)
        for scoring in scorings
        for kernel in kernels_for(scoring.variant, options.kernel)
    ]


def _score(
    scoring: Scoring, kernel: str, folder: RunFolder, options: EvalOptions, inference_precision: str
) -> Record:
    variant, threads = scoring.variant, this_machine().default_threads("latency")
    case = Case(
        model=variant.model,
        variant=variant.name,
        engine="openvino",
        kernel=kernel,
        inference_precision=inference_precision,
        threads=threads,
    )
    record = folder.new_record(case, variant.subject(), ("quality", variant.name, kernel))
    config = {
        "INFERENCE_PRECISION_HINT": inference_precision,
        "KV_CACHE_PRECISION": inference_precision,
        "INFERENCE_NUM_THREADS": str(threads),
    }
    try:
        runnable = Runnable.open(variant, kernel, None, options.graph_cache)
        ir = runnable.graph("stored")
        record.result.notes += runnable.notes()
        record.result.subject.weight_bytes = ir.bin.stat().st_size
        losses, compiled_precision = call_in_child(
            _losses, ir, runnable.library, scoring.windows, config, f"Scoring {variant.name}, {kernel} kernel"
        )
        loss = statistics.fmean(losses)
        if not loss < _LARGEST_LOSS:
            raise OvbenchError("Its logits are not finite. Rebuild it with a milder recipe.")
    except KernelUnavailable as error:
        record.end("skipped", str(error))
        return record
    except OvbenchError as error:
        record.end("failed", f"Scoring failed. {error}")
        return record
    record.result.case = case.model_copy(update={"inference_precision": compiled_precision})
    record.result.quality = Quality(
        perplexity=math.exp(loss),
        window_losses=losses,
        text=scoring.text.name,
        text_sha256=scoring.text.sha256,
        window=scoring.windows.shape[1],
    )
    record.end("ok")
    return record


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


def _tokens(text: Text, folder: Path, vocabulary: int | None, trust_remote_code: bool) -> np.ndarray:
    return tokenize(text, load_tokenizer(folder, trust_remote_code), vocabulary)


def _losses(
    ir: IR, library: Path | None, windows: np.ndarray, config: dict[str, str], title: str
) -> tuple[list[float], str]:
    from ovbench.evaluate.perplexity import window_losses

    return window_losses(ir, library, windows, config, title)
