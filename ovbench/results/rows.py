"""Flat rows, derived from result files. A value that is not known is None."""

import shlex
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from ovbench.errors import require_choice
from ovbench.files import shown_path
from ovbench.results.schema import Case, Phase, Quality, Result
from ovbench.results.statistics import paired_speedup, unpaired_speedup
from ovbench.results.store import Record

Row = dict[str, Any]

ROW_KEYS = (
    *Case.model_fields, "machine", "phase", "status", "reason", "latency_ms", "tokens_per_s", "rounds",
    "baseline", "speedup", "speedup_low", "speedup_high", "paired", "int8_share", "sparse_decompression",
    "perplexity", "text", "text_sha256", "window", "windows", "synthetic", "sparsity", "weight_bytes",
    "peak_rss_mb", "script", "fps", "count", "run", "notes",
)  # fmt: skip


def make_rows(records: Sequence[Record], baseline: str | None = None) -> list[Row]:
    results = [record.result for record in records]
    if baseline:
        require_choice("baseline", baseline, {result.case.variant for result in results})
    comparable = defaultdict(list)
    for result in results:
        if result.status == "ok" and result.case.kernel == "stock":
            comparable[_pairing_key(result)].append(result)
    baselines = _Baselines(results, baseline)
    scores = _Scores(results)
    rows = []
    for record in records:
        result = record.result
        row = _describe(record)
        if result.status != "ok":
            rows.append(row)
        elif result.quality:
            if not scores.is_shown_beside_timings(result):
                rows.append(row | {"phase": "quality"} | _quality(result.quality))
        else:
            reference = baselines.find(result, comparable[_pairing_key(result)])
            row |= _quality(scores.find(result))
            rows += [
                row | _timing(result, phase) | _speedup(result, reference, phase)
                for phase in result.rounds[0].phases
            ]
    return rows


class _Baselines:
    """Chooses among all of a run's variants, so that a failed baseline is not quietly replaced."""

    def __init__(self, results: Sequence[Result], named: str | None) -> None:
        self._named = named
        self._timed: dict[Hashable, list[Result]] = defaultdict(list)
        for result in results:
            if result.case.workload:
                self._timed[result.case.model, result.case.engine].append(result)

    def find(self, result: Result, comparable: Sequence[Result]) -> Result | None:
        of_model = self._timed[result.case.model, result.case.engine]
        same_run = [other for other in of_model if other.run == result.run]
        pool = same_run if len({other.case.variant for other in same_run}) > 1 else of_model
        name = self._named or result.baseline or min(pool, key=_compression).case.variant
        matches = [other for other in comparable if other.case.variant == name]
        return max(
            matches, key=lambda other: (other is result, other.run == result.run, other.created), default=None
        )


class _Scores:
    """Gives all timings of a model in one run scores from one text and protocol."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._scored: dict[str, list[Result]] = defaultdict(list)
        self._timed = set()
        for result in results:
            if result.status == "ok" and result.quality:
                self._scored[result.case.model].append(result)
            elif result.status == "ok":
                self._timed.add((result.run, *_weights_key(result)))

    def is_shown_beside_timings(self, result: Result) -> bool:
        return (result.run, *_weights_key(result)) in self._timed

    def find(self, result: Result) -> Quality | None:
        nearest_first = sorted(
            self._scored[result.case.model],
            key=lambda other: (other.run == result.run, other.created),
            reverse=True,
        )
        scores = [(other, other.quality) for other in nearest_first if other.quality]
        return next(
            (
                score
                for other, score in scores
                if score.protocol == scores[0][1].protocol and _weights_key(other) == _weights_key(result)
            ),
            None,
        )


def _weights_key(result: Result) -> tuple[Hashable, ...]:
    return (result.subject.fingerprint, result.case.kernel, result.case.inference_precision)


def _compression(result: Result) -> tuple[float, float, bool, str]:
    subject = result.subject
    return (
        -round(subject.weight_bits or 0),
        round(subject.sparsity or 0, 1),
        bool(subject.int8_activation_share),
        result.case.variant,
    )


def _pairing_key(result: Result) -> Hashable:
    return (result.case.without_variant(), result.subject.synthetic, result.machine.model_dump_json())


def _describe(record: Record) -> Row:
    result, subject = record.result, record.result.subject
    peaks = [measured.peak_rss_mb for measured in result.rounds if measured.peak_rss_mb]
    script = shown_path(record.path.parent / result.script) if result.script else None
    imitated = subject.stand_in_for
    stand_in = [f"A Llama-style stand-in with the matrix and cache sizes of {imitated}."] if imitated else []
    return (
        dict.fromkeys(ROW_KEYS)
        | result.case.model_dump()
        | {
            "extra_args": shlex.join(result.case.extra_args) or None,
            "machine": result.machine.label,
            "status": result.status,
            "reason": result.reason,
            "int8_share": result.executed.int8_share,
            "sparse_decompression": result.executed.sparse_decompression,
            "synthetic": subject.synthetic,
            "sparsity": subject.sparsity,
            "weight_bytes": subject.weight_bytes,
            "peak_rss_mb": max(peaks, default=None),
            "script": script,
            "run": result.run,
            "notes": " ".join(stand_in + result.notes) or None,
        }
    )


def _quality(quality: Quality | None) -> Row:
    if quality is None:
        return {}
    return quality.model_dump(exclude={"window_losses"}) | {"windows": len(quality.window_losses)}


def _round_latencies(result: Result, phase: Phase) -> list[float]:
    return [statistics.median(measured.phases[phase].latencies_ms) for measured in result.rounds]


def _timing(result: Result, phase: Phase) -> Row:
    return {
        "phase": phase,
        "latency_ms": statistics.median(_round_latencies(result, phase)),
        "tokens_per_s": statistics.median(measured.phases[phase].tokens_per_s for measured in result.rounds),
        "rounds": len(result.rounds),
    }


def _round_times(result: Result, phase: Phase) -> list[float]:
    """Requests that run side by side wait for each other, so their speed is their throughput."""
    if result.case.hint == "throughput" or (result.case.streams or 1) > 1:
        return [1 / measured.phases[phase].tokens_per_s for measured in result.rounds]
    return _round_latencies(result, phase)


def _speedup(result: Result, reference: Result | None, phase: Phase) -> Row:
    if reference is None or phase not in reference.rounds[0].phases:
        return {}
    if reference is result:
        return {
            "baseline": result.case.variant,
            "speedup": 1.0,
            "speedup_low": 1.0,
            "speedup_high": 1.0,
            "paired": True,
        }
    paired = reference.run == result.run and len(reference.rounds) == len(result.rounds)
    ratio = (paired_speedup if paired else unpaired_speedup)(
        _round_times(reference, phase), _round_times(result, phase)
    )
    return {
        "baseline": reference.case.variant,
        "speedup": ratio.value,
        "speedup_low": ratio.low,
        "speedup_high": ratio.high,
        "paired": paired,
    }
