"""Speed-ups with 95% intervals. A round is one observation: samples within it share its noise."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Ratio(NamedTuple):
    value: float
    low: float | None
    high: float | None


def paired_speedup(baseline_times: Sequence[float], times: Sequence[float]) -> Ratio:
    """The geometric mean of each round's ratio, so drift between rounds cancels."""
    logs = [math.log(base / time) for base, time in zip(baseline_times, times, strict=True)]
    if len(logs) < 2:
        return Ratio(math.exp(logs[0]), None, None)
    return _interval(statistics.fmean(logs), statistics.variance(logs) / len(logs), len(logs) - 1)


def unpaired_speedup(baseline_times: Sequence[float], times: Sequence[float]) -> Ratio:
    """For separate runs. Their rounds say nothing of the drift between them, so there is no interval."""
    return Ratio(statistics.median(baseline_times) / statistics.median(times), None, None)


def _interval(mean: float, variance: float, degrees_of_freedom: int) -> Ratio:
    from scipy.special import stdtrit

    margin = float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(variance)
    return Ratio(math.exp(mean), math.exp(mean - margin), math.exp(mean + margin))
