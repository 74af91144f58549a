"""A speed-up from cases that took turns, with a 95% interval that allows for both kinds of noise.

Neighbouring cycles share their noise, so a round's error is judged from blocks of them. Two processes also
differ by a steady amount, which only new rounds average out. A few rounds say little of that amount, so they
are pooled with what is usual, which counts as a few more.
"""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from ovbench.results.statistics import Ratio, student_quantile, variance

# Of the log ratio of two processes with one model. tools/check_method.py measures it.
_USUAL_DEVIATION = 0.012
USUAL_WEIGHT = 4  # In rounds.
_BLOCKS = 8

Cost = tuple[float, int]  # A time, and the units of work that it is for.
_Value = TypeVar("_Value")


class _Round(NamedTuple):
    mean: float
    variance: float  # Of that mean.
    degrees_of_freedom: int


def ratio_by_turns(log_ratios: Sequence[Sequence[float]]) -> Ratio:
    """From each round's log ratios, in the order of their cycles."""
    rounds = [_summarize(logs) for logs in log_ratios]
    # A disturbed round counts for less, as far as its own variance can be trusted.
    pooled = statistics.fmean(measured.variance for measured in rounds)
    trust = 0.5 * (min(map(len, log_ratios)) >= 4 * _BLOCKS)
    weights = [
        1 / (_USUAL_DEVIATION**2 + trust * measured.variance + (1 - trust) * pooled) for measured in rounds
    ]
    mean = statistics.fmean([measured.mean for measured in rounds], weights)
    assumed = min(USUAL_WEIGHT, sum(measured.degrees_of_freedom for measured in rounds))
    if not (degrees_of_freedom := assumed + len(rounds) - 1):
        return Ratio(math.exp(mean), None, None)
    scatter = sum(
        weight * (measured.mean - mean) ** 2 for measured, weight in zip(rounds, weights, strict=True)
    )
    scale = (max(assumed, 1) + scatter) / degrees_of_freedom
    margin = student_quantile(degrees_of_freedom) * math.sqrt(scale / sum(weights))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def ratio_of_sums(rounds: Sequence[Sequence[tuple[Cost, Cost]]]) -> Ratio:
    """Their time for a unit over ours, from each round's pairs of time slices.

    Slices differ in their mix of prompts and tokens, so none can be trimmed, and long ones weigh more.
    """

    def log_ratio(pairs: Sequence[tuple[Cost, Cost]]) -> float:
        theirs, ours = (
            sum(time for time, _ in side) / max(1, sum(n for _, n in side))
            for side in zip(*pairs, strict=True)
        )
        return math.log(theirs / ours)

    blocks = [block for pairs in rounds for block in in_blocks(pairs, _BLOCKS)]
    mean = log_ratio([pair for block in blocks for pair in block])
    if len(blocks) < 2:
        return Ratio(math.exp(mean), None, None)
    # The jackknife over blocks, and what whole processes differ by.
    without = [
        log_ratio([pair for other in blocks if other is not block for pair in other]) for block in blocks
    ]
    within = variance(without) * (len(blocks) - 1) ** 2 / len(blocks)
    scatter = variance([log_ratio(pairs) for pairs in rounds]) * (len(rounds) - 1) if len(rounds) > 1 else 0
    between = (USUAL_WEIGHT * _USUAL_DEVIATION**2 + scatter) / (USUAL_WEIGHT + len(rounds) - 1) / len(rounds)
    margin = student_quantile(len(blocks) - 1) * math.sqrt(within + between)
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def in_blocks(values: Sequence[_Value], most: int) -> list[Sequence[_Value]]:
    count = min(most, len(values))
    return [
        values[len(values) * index // count : len(values) * (index + 1) // count] for index in range(count)
    ]


def _summarize(logs: Sequence[float]) -> _Round:
    """The mean of the middle half, as a burst hits one turn and not its partner. Its error is Tukey's."""
    cut = len(logs) // 4 if len(logs) >= _BLOCKS else 0
    kept = sorted(logs)[cut : len(logs) - cut]
    clipped = [min(max(value, kept[0]), kept[-1]) for value in logs]
    means = [statistics.fmean(block) for block in in_blocks(clipped, _BLOCKS)]
    spread = variance(means) / len(means) * (len(logs) / len(kept)) ** 2 if len(means) > 1 else 0
    return _Round(statistics.fmean(kept), spread, min(len(means), len(kept)) - 1)
