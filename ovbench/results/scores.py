"""The quality keys of rows, and which scores may stand beside which timings."""

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

from ovbench.results.schema import Quality, Result, TaskScore
from ovbench.results.statistics import mean_interval

DEGRADED_INCREASE = 0.2  # Unless the command gave a limit.

Keys = dict[str, Any]


class Scores:
    """Gives all timings of a model in one run scores from one text and protocol: their own run's, or the
    newest."""

    def __init__(self, results: Sequence[Result]) -> None:
        self._scored: dict[str, list[Result]] = defaultdict(list)
        self._timed = set()
        for result in sorted(results, key=lambda result: result.created, reverse=True):
            if result.status == "ok" and (result.quality or result.tasks):
                self._scored[result.case.model].append(result)
            elif result.status == "ok":
                self._timed.add((result.run, *_weights_key(result)))

    def own_rows(self, result: Result) -> list[Keys]:
        """A perplexity that stands beside timings of its run gets no row of its own."""
        if result.quality:
            is_shown = (result.run, *_weights_key(result)) in self._timed
            samples = [sample.model_dump() for sample in result.quality.samples]
            return (
                [] if is_shown else [self._perplexity(result, result.quality) | {"samples": samples or None}]
            )
        return [
            task_keys(score) | {"score_recovered": self._recovered(result, score)} for score in result.tasks
        ]

    def beside(self, timed: Result) -> Keys:
        nearest_first = sorted(
            self._scored.get(timed.case.model, ()), key=lambda other: other.run != timed.run
        )
        protocol = next((other.quality.protocol for other in nearest_first if other.quality), None)
        settings = {score.task: score.settings for other in reversed(nearest_first) for score in other.tasks}
        keys: Keys = {}
        tasks: dict[str, float] = {}
        for other in (other for other in nearest_first if _weights_key(other) == _weights_key(timed)):
            if other.quality and other.quality.protocol == protocol and not keys:
                keys = self._perplexity(other, other.quality)
                keys["scoring_notes"] = [note for note in other.notes if note not in timed.notes]
            for score in other.tasks:
                if score.settings == settings[score.task]:
                    tasks.setdefault(score.task, score.value)
        return keys | {"task_scores": tasks or None}

    def _perplexity(self, result: Result, quality: Quality) -> Keys:
        reference = self._reference_perplexity(result, quality)
        increase = quality.perplexity / reference - 1 if reference else None
        limit = DEGRADED_INCREASE if quality.allowed_increase is None else quality.allowed_increase
        keys = quality.model_dump(include={"perplexity", "text", "text_sha256", "window"}) | {
            "windows": len(quality.window_losses),
            "reference_perplexity": reference,
            "perplexity_increase": increase,
            "degraded": None if increase is None else round(increase, 5) > limit,
        }
        if bounds := mean_interval(quality.window_losses):
            keys |= {"perplexity_low": math.exp(bounds[0]), "perplexity_high": math.exp(min(700, bounds[1]))}
        for name, values, most in (
            ("kl_divergence", quality.window_divergences, math.inf),
            ("top_token_agreement", quality.window_agreements, 1.0),
        ):
            keys[name] = statistics.fmean(values) if values else None
            if bounds := mean_interval(values):
                keys |= {f"{name}_low": max(0.0, bounds[0]), f"{name}_high": min(most, bounds[1])}
        return keys

    def _reference_perplexity(self, result: Result, quality: Quality) -> float | None:
        """The source's, or where that could not run, an uncompressed variant's."""
        if quality.reference_losses:
            return math.exp(statistics.fmean(quality.reference_losses))
        for other in sorted(self._scored[result.case.model], key=Result.compression):
            is_uncompressed = (other.subject.weight_bits or 0) >= 16 and (other.subject.sparsity or 0) < 0.1
            if is_uncompressed and other.quality and other.quality.protocol == quality.protocol:
                return other.quality.perplexity
        return None

    def _recovered(self, result: Result, score: TaskScore) -> float | None:
        """Of the least compressed model's score with the same settings."""
        alike = [
            (other, theirs.value)
            for other in self._scored[result.case.model]
            for theirs in other.tasks
            if (theirs.task, theirs.metric, theirs.settings) == (score.task, score.metric, score.settings)
        ]
        baseline, value = min(alike, key=lambda pair: (pair[0].compression(), pair[0].run != result.run))
        over, under = (score.value, value) if score.higher_is_better else (value, score.value)
        return (
            over / under if under and (len(alike) > 1 or (baseline.subject.weight_bits or 0) >= 16) else None
        )


def task_keys(score: TaskScore) -> Keys:
    keys = {"task": score.task, "metric": score.metric, "score": score.value, "score_error": score.error}
    return keys | {"task_settings": score.settings}


def _weights_key(result: Result) -> tuple[Hashable, ...]:
    case = result.case
    return (result.subject.fingerprint, case.kernel, case.inference_precision, case.device)
