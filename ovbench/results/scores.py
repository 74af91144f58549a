"""The quality keys of rows, and which scores may stand beside which timings."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from ovbench.results.fields import Keys
from ovbench.results.schema import Quality, Result, TaskScore
from ovbench.results.statistics import mean_interval

DEGRADED_INCREASE = 0.2  # Unless the command gave a limit.


class Scores:
    """Gives all timings of a model in one run scores from one text and protocol: their own run's, or the
    newest."""

    def __init__(self, results: Sequence[Result]) -> None:
        finished = sorted(
            (result for result in results if result.status == "ok"),
            key=lambda result: result.created,
            reverse=True,
        )
        scored = [result for result in finished if result.quality or result.tasks]
        self._timed = {(result.run, *_weights_key(result)) for result in finished if result.rounds}
        # The first entry for a key stays: the newest. A run of None stands for any.
        self._protocols: dict[Hashable, Hashable] = {}
        self._perplexities: dict[Hashable, Result] = {}
        self._task_settings: dict[Hashable, dict[str, str]] = defaultdict(dict)
        self._task_values: dict[Hashable, dict[tuple[str, str], float]] = defaultdict(dict)
        for result in scored:
            for place in _places(result):
                self._index(result, place)
        self._uncompressed: dict[Hashable, Quality] = {}
        self._least_compressed: dict[Hashable, tuple[Result, float]] = {}
        self._counts: Counter[Hashable] = Counter()
        for result in sorted(scored, key=Result.compression):
            self._index_references(result)

    def _index(self, result: Result, place: Hashable) -> None:
        # A score against another model belongs to its decision alone.
        if result.quality and (place == _places(result)[0] or not result.quality.reference_model):
            self._protocols.setdefault(place, result.quality.plan)
            self._perplexities.setdefault((place, _weights_key(result), result.quality.plan), result)
        for score in result.tasks:
            self._task_settings[place].setdefault(score.task, score.settings)
            self._task_values[place, _weights_key(result)].setdefault(
                (score.task, score.settings), score.value
            )

    def _index_references(self, result: Result) -> None:
        subject, model = result.subject, result.case.model
        is_untouched = (subject.weight_bits or 0) >= 16 and (subject.sparsity or 0) < 0.1
        if result.quality and is_untouched and not result.case.quantized_cache:
            self._uncompressed.setdefault((model, result.quality.protocol), result.quality)
        for score in result.tasks:
            self._counts[model, *_measure(score)] += 1
            for place in _places(result):
                self._least_compressed.setdefault((place, *_measure(score)), (result, score.value))

    def own_rows(self, result: Result) -> list[Keys]:
        """A perplexity that stands beside timings of its run gets no row of its own."""
        if result.quality:
            is_shown = (result.run, *_weights_key(result)) in self._timed
            return [] if is_shown else [self._perplexity(result, result.quality)]
        return [
            task_keys(score) | {"score_recovered": self._recovered(result, score)} for score in result.tasks
        ]

    def beside(self, timed: Result) -> Keys:
        places, weights = _places(timed), _weights_key(timed)
        protocol = next(filter(None, map(self._protocols.get, places)), None)
        other = next(
            filter(None, (self._perplexities.get((place, weights, protocol)) for place in places)), None
        )
        keys: Keys = {}
        if other and other.quality:
            keys = self._perplexity(other, other.quality)
            keys["scoring_notes"] = [note for note in other.notes if note not in timed.notes]
        settings = self._task_settings[places[1]] | self._task_settings[places[0]]
        tasks: dict[str, float] = {}
        for place in places:
            for (task, name), value in self._task_values[place, weights].items():
                if name == settings[task]:
                    tasks.setdefault(task, value)
        return keys | {"task_scores": tasks or None}

    def _perplexity(self, result: Result, quality: Quality) -> Keys:
        counts, theirs = quality.scored_tokens, self._reference_losses(result, quality)
        ratio = quality.token_ratio or 1  # An increase is for each of the reference's tokens.
        reference = math.exp(ratio * statistics.fmean(theirs, counts)) if theirs else None
        increase = (
            math.exp(min(700, ratio * math.log(quality.perplexity))) / reference - 1 if reference else None
        )
        bits = sum(counts) * math.log2(quality.perplexity)
        limit = DEGRADED_INCREASE if quality.allowed_increase is None else quality.allowed_increase
        keys = quality.model_dump(
            include={
                "perplexity",
                "text",
                "text_sha256",
                "window",
                "windows_start_with_bos",
                "planned_windows",
                "reference_model",
                "token_ratio",
            }
        ) | {
            "windows": len(quality.window_losses),
            "scored_tokens": sum(counts),
            "chat": bool(quality.answer_tokens),
            "bits_per_byte": bits / sum(quality.window_bytes) if any(quality.window_bytes) else None,
            "reference_perplexity": reference,
            "perplexity_increase": increase,
            "degraded": None if increase is None else round(increase, 5) > limit,
        }
        # Texts differ far more than variants do, so the increase is taken within each window.
        excess = [ratio * (ours - other) for ours, other in zip(quality.window_losses, theirs, strict=False)]
        for name, logs, offset in (
            ("perplexity", quality.window_losses, 0),
            ("perplexity_increase", excess, 1),
        ):
            if bounds := mean_interval(logs, counts):
                low, high = (math.exp(min(700, bound)) - offset for bound in bounds)
                keys |= {f"{name}_low": low, f"{name}_high": high}
        for name, values, most in (
            ("kl_divergence", quality.window_divergences, math.inf),
            ("top_token_agreement", quality.window_agreements, 1.0),
        ):
            keys[name] = statistics.fmean(values, counts) if values else None
            if bounds := mean_interval(values, counts):
                keys |= {f"{name}_low": max(0.0, bounds[0]), f"{name}_high": min(most, bounds[1])}
        return keys

    def _reference_losses(self, result: Result, quality: Quality) -> list[float]:
        """The source's, or where that could not run, an uncompressed variant's."""
        other = self._uncompressed.get((result.case.model, quality.protocol))
        return quality.reference_losses or (other.window_losses if other else [])

    def _recovered(self, result: Result, score: TaskScore) -> float | None:
        """Of the least compressed model's score with the same settings."""
        in_own_run, in_any = (self._least_compressed[place, *_measure(score)] for place in _places(result))
        baseline, value = min(in_own_run, in_any, key=lambda pair: pair[0].compression())
        over, under = (score.value, value) if score.higher_is_better else (value, score.value)
        has_peer = self._counts[result.case.model, *_measure(score)] > 1
        return over / under if under and (has_peer or (baseline.subject.weight_bits or 0) >= 16) else None


def task_keys(score: TaskScore) -> Keys:
    keys = {"task": score.task, "metric": score.metric, "score": score.value, "score_error": score.error}
    return keys | {"task_settings": score.settings}


def _places(result: Result) -> tuple[Hashable, Hashable]:
    """Where to look, the nearer first."""
    return (result.case.model, result.run), (result.case.model, None)


def _measure(score: TaskScore) -> tuple[str, str, str]:
    return score.task, score.metric, score.settings


def _weights_key(result: Result) -> tuple[Hashable, ...]:
    case = result.case
    return (
        result.subject.fingerprint,
        result.subject.checksum,
        result.subject.description,
        case.kernel,
        case.quantized_cache,
        case.runtime.load_config,
        case.inference_precision,
        case.device,
    )
