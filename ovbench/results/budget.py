"""Scores against their limits. One is within its limit only when its whole 95% interval is."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from ovbench.results.fields import Keys, Row
from ovbench.results.schema import AnswerCounts, Quality, TaskScore
from ovbench.results.statistics import mean_interval, paired_share_interval

MOST_NEW_FAULTS = 1 / 4  # Of the answers. Any change in the arithmetic moves a few.
_DIGITS = 5  # The rest is rounding, which must not break a limit of 0.


class Check(NamedTuple):
    measure: Literal["perplexity", "kl", "task", "answers"]
    of: str  # The kind of text, or the task.
    value: float | None
    low: float | None
    high: float | None
    size: int  # The tokens, questions or answers behind it.
    limit: float | None

    @property
    def is_past(self) -> bool:
        """As measured, whatever its interval."""
        return self.value is not None and self.limit is not None and round(self.value, _DIGITS) > self.limit

    @property
    def is_within(self) -> bool | None:
        """None where that cannot be told."""
        if self.low is None or self.high is None or self.limit is None:
            return None
        return True if round(self.high, _DIGITS) <= self.limit else False if self.low > self.limit else None

    @property
    def size_needed(self) -> int | None:
        """To tell, were its value to stay. An interval narrows with the root of the size."""
        if self.value is None or self.high is None or self.limit is None or self.value == self.limit:
            return None
        times = (self.high - self.value) / abs(self.limit - self.value)
        # Where no answer has changed, the interval narrows with the size itself.
        return math.ceil(
            self.size
            * max(1.2, times if self.measure == "task" and self.high == -(self.low or 0) else times**2)
        )

    def as_exact(self) -> "Check":
        return self._replace(low=self.value, high=self.value)


class Budget(NamedTuple):
    """The limits that were asked for, by their measures."""

    perplexity: float | None
    kl: float | None = None
    task: float | None = None

    def is_kept_by(self, rows: Sequence[Row]) -> bool:
        """The rows are all of one variant. What was not scored does not pass."""
        checks = [check for row in rows for check in checks_in(row)]
        asked = {measure for measure, limit in self._asdict().items() if limit is not None}
        return asked <= {check.measure for check in checks} and all(check.is_within for check in checks)


def verdict_of(checks: Iterable[Check]) -> bool | None:
    """The worst decides."""
    verdicts = {check.is_within for check in checks if check.limit is not None}
    return False if False in verdicts else True if verdicts == {True} else None


def checks_in(row: Row) -> list[Check]:
    return [Check(**keys) for keys in row.budget_checks or ()]


def budget_keys(checks: Sequence[Check]) -> Keys:
    limited = [check for check in checks if check.limit is not None]
    has_budget = any(check.measure != "answers" for check in limited)  # Only that limit is always there.
    return {
        "within_budget": verdict_of(limited) if has_budget else None,
        "budget_checks": [check._asdict() for check in limited] or None,
    }


def text_checks(quality: Quality, reference_losses: Sequence[float]) -> Iterator[Check]:
    """For each kind of text. Texts differ far more than variants do, so the increase is taken by window."""
    ratio, counts = (
        quality.token_ratio or 1,
        quality.scored_tokens,
    )  # It is for each of the reference's tokens.
    excess = [
        ratio * (ours - theirs) for ours, theirs in zip(quality.window_losses, reference_losses, strict=False)
    ]
    kinds = quality.window_kinds or [""] * len(counts)
    for kind in dict.fromkeys(kinds):
        members = [at for at, other in enumerate(kinds) if other == kind]
        size = sum(counts[at] for at in members)
        rise, low, high = (log and math.expm1(min(700, log)) for log in _estimate(excess, counts, members))
        yield Check("perplexity", kind, rise, low, high, size, quality.allowed_increase)
        nats, low, high = _estimate(quality.window_divergences, counts, members)
        yield Check("kl", kind, nats, low and max(0.0, low), high, size, quality.allowed_kl)


def task_check(score: TaskScore, reference: TaskScore | None) -> Check:
    """The share of the questions that it loses, or for a metric without right and wrong, of the score."""
    check = Check("task", score.task, None, None, None, len(score.items), score.allowed_drop)
    if reference and score.items and len(score.items) == len(reference.items):
        lost, won = flipped(score, reference)
        low, high = paired_share_interval(lost, won, check.size)
        return check._replace(value=(lost - won) / check.size, low=low, high=high)
    if reference and reference.value:
        drop = (reference.value - score.value) / abs(reference.value)
        return check._replace(value=drop if score.higher_is_better else -drop).as_exact()
    return check


def flipped(score: TaskScore, reference: TaskScore) -> tuple[int, int]:
    """The questions that went from right to wrong, and from wrong to right."""
    pairs = list(zip(reference.items, score.items, strict=True))
    return pairs.count(("1", "0")), pairs.count(("0", "1"))


def answers_check(counts: AnswerCounts) -> Check:
    share = (counts.faulty - counts.faulty_in_source) / counts.answers
    return Check("answers", "", share, share, share, counts.answers, MOST_NEW_FAULTS)


def _estimate(
    values: Sequence[float], counts: Sequence[int], members: Sequence[int]
) -> tuple[float | None, float | None, float | None]:
    if not values:
        return None, None, None
    chosen, weights = [values[at] for at in members], [counts[at] for at in members]
    low, high = mean_interval(chosen, weights) or (None, None)
    return statistics.fmean(chosen, weights), low, high
