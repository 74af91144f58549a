"""Speed-ups with 95% intervals. A round is one observation: samples within it share its noise."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

_DEVIATION_PER_MAD = 1.4826
_NORMAL_QUANTILE = statistics.NormalDist().inv_cdf(0.975)


class Ratio(NamedTuple):
    value: float
    low: float | None
    high: float | None

    def times(self, factor: float) -> "Ratio":
        return Ratio(factor * self.value, self.low and factor * self.low, self.high and factor * self.high)

    def inverse(self) -> "Ratio":
        return Ratio(1 / self.value, self.high and 1 / self.high, self.low and 1 / self.low)


def paired_speedup(
    baseline_times: Sequence[float], times: Sequence[float], least_variance: float = 0
) -> Ratio:
    """The geometric mean of each round's ratio, so drift between rounds cancels.

    A few rounds can agree by luck. `least_variance` is what the noise within one adds to its log ratio.
    """
    logs = [math.log(base / time) for base, time in zip(baseline_times, times, strict=False)]
    if len(logs) < 2:
        return Ratio(math.exp(logs[0]), None, None)
    mean, margin = statistics.fmean(logs), _margin(max(variance(logs), least_variance), len(logs))
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))


def median_variance(samples: Sequence[float]) -> float:
    """Of the log of their median, were they independent. They are not, so this is a lower bound."""
    if len(samples) == 1:
        return 0.0
    logs = list(map(math.log, samples))
    centre = statistics.median(logs)
    deviation = _DEVIATION_PER_MAD * statistics.median(abs(value - centre) for value in logs)
    return math.pi / 2 * deviation**2 / len(logs)


def separate_runs_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Ratio:
    """Welch's interval. It covers the noise within each run, and not the drift between them."""
    from scipy.stats import ttest_ind

    sides = [[math.log(value) for value in values] for values in (numerators, denominators)]
    ratio = math.exp(statistics.fmean(sides[0]) - statistics.fmean(sides[1]))
    if min(map(len, sides)) < 2 or not any(map(variance, sides)):
        return Ratio(ratio, None, None)
    return Ratio(ratio, *map(math.exp, ttest_ind(*sides, equal_var=False).confidence_interval()))


def unpaired_speedup(baseline_times: Sequence[float], times: Sequence[float]) -> Ratio:
    """For separate runs. Their rounds say nothing of the drift between them, so there is no interval."""
    return Ratio(statistics.median(baseline_times) / statistics.median(times), None, None)


def mean_interval(values: Sequence[float], weights: Sequence[float]) -> tuple[float, float] | None:
    """Of the weighted mean, as for a ratio of two sums."""
    if len(values) < 2:
        return None
    mean, usual = statistics.fmean(values, weights), statistics.fmean(weights)
    residuals = [(value - mean) * weight / usual for value, weight in zip(values, weights, strict=True)]
    margin = _margin(variance(residuals), len(values))
    return mean - margin, mean + margin


def share_interval(count: int, total: int) -> tuple[float, float]:
    """Wilson's."""
    square = _NORMAL_QUANTILE**2
    margin = _NORMAL_QUANTILE * math.sqrt(count * (total - count) / total + square / 4)
    low, high = ((count + square / 2 + side) / (total + square) for side in (-margin, margin))
    return max(0.0, low), min(1.0, high)


def paired_share_interval(lost: int, won: int, total: int) -> tuple[float, float]:
    """Of the share that is lost on balance, after Bonett and Price. A few unchanged answers prove little."""
    down, up = ((count + 1) / (total + 2) for count in (lost, won))
    margin = _NORMAL_QUANTILE * math.sqrt((down + up - (down - up) ** 2) / (total + 2))
    return max(-1.0, down - up - margin), min(1.0, down - up + margin)


def _margin(spread: float, count: int) -> float:
    """scipy.stats takes a second to import and a millisecond a call, and a report has thousands of rows."""
    return student_quantile(count - 1) * math.sqrt(spread / count)


@functools.cache
def student_quantile(degrees_of_freedom: float) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(degrees_of_freedom, 0.975))


def variance(values: Sequence[float]) -> float:
    """The standard library's computes in exact fractions, which is slow over thousands of rows."""
    mean = statistics.fmean(values)
    return math.fsum((value - mean) ** 2 for value in values) / (len(values) - 1)
