"""The quality keys of rows, and which scores may stand beside which timings."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

from ovbench.results.budget import Check, answers_check, budget_keys, flipped, task_check, text_checks
from ovbench.results.fields import Keys
from ovbench.results.schema import AnswerCounts, Quality, Result, TaskScore
from ovbench.results.statistics import mean_interval, share_interval

DEGRADED_INCREASE = 0.2  # Unless the command gave a limit.
_TEXT_KEYS = {"perplexity": "perplexity_increase", "kl": "kl_divergence"}
_SHOWN_AS_STORED = {
    "perplexity", "text", "text_sha256", "window", "windows_start_with_bos", "planned_windows",
    "reference_model", "token_ratio",
}  # fmt: skip

_Part = tuple[Keys, list[Check]]  # Of a row.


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
        self._tasks: dict[Hashable, dict[Hashable, tuple[Result, TaskScore]]] = defaultdict(dict)
        self._answers = {
            (result.run, *_weights_key(result)): result.answers for result in finished if result.answers
        }
        for result in scored:
            for place in _places(result):
                self._index(result, place)
        self._uncompressed: dict[Hashable, Quality] = {}
        self._least_compressed: dict[Hashable, tuple[Result, TaskScore]] = {}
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
            self._tasks[place, _weights_key(result)].setdefault(_measure(score), (result, score))

    def _index_references(self, result: Result) -> None:
        model = result.case.model
        if result.quality and _is_untouched(result):
            self._uncompressed.setdefault((model, result.quality.protocol), result.quality)
        for score in result.tasks:
            self._counts[model, *_measure(score)] += 1
            for place in _places(result):
                self._least_compressed.setdefault((place, *_measure(score)), (result, score))

    def own_rows(self, result: Result) -> list[Keys]:
        """A perplexity that stands beside timings of its run gets no row of its own."""
        if result.quality:
            is_shown = (result.run, *_weights_key(result)) in self._timed
            return (
                []
                if is_shown
                else [_judged([self._of_text(result, result.quality), self._of_answers(result)])]
            )
        return [_judged([self._of_task(result, score)]) for score in result.tasks]

    def beside(self, timed: Result) -> Keys:
        places, weights = _places(timed), _weights_key(timed)
        protocol = next(filter(None, map(self._protocols.get, places)), None)
        other = next(
            filter(None, (self._perplexities.get((place, weights, protocol)) for place in places)), None
        )
        parts, notes = [self._of_answers(timed)], []
        if other and other.quality:
            parts.append(self._of_text(other, other.quality))
            notes = [note for note in other.notes if note not in timed.notes]
        settings = self._task_settings[places[1]] | self._task_settings[places[0]]
        found: dict[Hashable, tuple[Result, TaskScore]] = {}
        for place in places:
            for measure, (result, score) in self._tasks[place, weights].items():
                if score.settings == settings[score.task]:
                    found.setdefault(measure, (result, score))
        of_tasks, tasks = [self._of_task(*pair) for pair in found.values()], dict[str, float]()
        for _, score in found.values():
            tasks.setdefault(score.task, score.value)
        flips = max((keys["flips"] for keys, _ in of_tasks if "flips" in keys), default=None)
        keys = _judged([*parts, *(({}, checks) for _, checks in of_tasks)])
        return keys | {"task_scores": tasks or None, "flips": flips, "scoring_notes": notes}

    def _of_text(self, result: Result, quality: Quality) -> _Part:
        counts, theirs = quality.scored_tokens, self._reference_losses(result, quality)
        checks = list(text_checks(quality, theirs))
        bits = sum(counts) * math.log2(quality.perplexity)
        keys: Keys = quality.model_dump(include=_SHOWN_AS_STORED) | {
            "windows": len(quality.window_losses),
            "scored_tokens": sum(counts),
            "chat": bool(quality.answer_tokens),
            "bits_per_byte": bits / sum(quality.window_bytes) if any(quality.window_bytes) else None,
            "kl_by_position": quality.kl_by_position or None,
        }
        if theirs:
            keys["reference_perplexity"] = math.exp(
                (quality.token_ratio or 1) * statistics.fmean(theirs, counts)
            )
        if bounds := mean_interval(quality.window_losses, counts):
            keys["perplexity_low"], keys["perplexity_high"] = (math.exp(min(700, bound)) for bound in bounds)
        if values := quality.window_agreements:
            keys["top_token_agreement"] = statistics.fmean(values, counts)
        if bounds := mean_interval(values, counts):
            keys |= {
                "top_token_agreement_low": max(0.0, bounds[0]),
                "top_token_agreement_high": min(1.0, bounds[1]),
            }
        by_text: dict[str, Keys] = defaultdict(dict)
        # Of several kinds of text, the worst stands in the row.
        for check in sorted(checks, key=lambda check: check.value or 0):
            keys |= (figure := _with_interval(_TEXT_KEYS[check.measure], check))
            by_text[check.of] |= figure
        keys["by_text"] = {kind: by_text[kind] for kind in quality.window_kinds} or None
        if theirs:
            keys["degraded"] = (
                quality.allowed_increase is None and keys["perplexity_increase"] > DEGRADED_INCREASE
            )
        return keys, _as_known(result, checks)

    def _of_task(self, result: Result, score: TaskScore) -> _Part:
        """Against the source, or where that did not run, against the least compressed variant."""
        in_own_run, in_any = (self._least_compressed[place, *_measure(score)] for place in _places(result))
        baseline, theirs = min(in_own_run, in_any, key=lambda pair: pair[0].compression())
        has_peer = self._counts[result.case.model, *_measure(score)] > 1 or _is_untouched(baseline)
        reference = score.reference or (theirs if has_peer else None)
        check = task_check(score, reference)
        keys = task_keys(score) | _with_interval("score_drop", check)
        if reference:
            over, under = (score.value, reference.value)[:: 1 if score.higher_is_better else -1]
            keys["score_recovered"] = over / under if under else None
        if reference and score.items and len(reference.items) == (total := len(score.items)):
            lost, won = flipped(score, reference)
            keys |= {
                "flips": (lost + won) / total,
                "flips_to_wrong": lost / total,
                "flips_to_right": won / total,
            }
            keys["flips_low"], keys["flips_high"] = share_interval(lost + won, total)
        # A compressed peer shows nothing of the loss against the source.
        return keys, _as_known(
            result, [check if score.reference or _is_untouched(baseline) else task_check(score, None)]
        )

    def _of_answers(self, result: Result) -> _Part:
        counts: AnswerCounts | None = self._answers.get((result.run, *_weights_key(result)))
        if not counts:
            return {}, []
        return counts.model_dump(exclude={"faulty", "faulty_in_source"}), [answers_check(counts)]

    def _reference_losses(self, result: Result, quality: Quality) -> list[float]:
        """The source's, or where that could not run, an uncompressed variant's."""
        other = self._uncompressed.get((result.case.model, quality.protocol))
        return quality.reference_losses or (other.window_losses if other else [])


def _judged(parts: Sequence[_Part]) -> Keys:
    keys = {key: value for part, _ in parts for key, value in part.items()}
    checks = [check for _, of_part in parts for check in of_part]
    return keys | budget_keys(checks) | ({"degraded": True} if any(check.is_past for check in checks) else {})


def _with_interval(key: str, check: Check) -> Keys:
    return {key: check.value, f"{key}_low": check.low, f"{key}_high": check.high}


def _is_untouched(result: Result) -> bool:
    return result.subject.is_untouched and not result.case.quantized_cache


def _as_known(result: Result, checks: list[Check]) -> list[Check]:
    """The untouched model is the source on any text, so it needs no interval to be within a limit."""
    is_own = not (result.quality and result.quality.reference_model)
    return [check.as_exact() for check in checks] if is_own and _is_untouched(result) else checks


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
