"""Scoring in stages, which stops once a variant is clearly within or past a limit."""

import math
from collections.abc import Mapping

import numpy as np

from ovbench.results.statistics import mean_interval

Means = dict[str, float]  # Of a window, by the field of Quality.

LEAST_WINDOWS = 4  # That may decide.
LEAST_WINDOWS_OF_FLOATS = 2  # Those hardly differ from the source.
_STRIDES = (8, 4, 2)  # So each stage is spread over the whole text.


def stages_of(count: int, least: int = LEAST_WINDOWS) -> list[range]:
    """The windows that have been scored after each."""
    early = (range(0, count, stride) for stride in _STRIDES)
    return [*(stage for stage in early if len(stage) >= least), range(count)]


def is_settled(scored: Mapping[int, Means], counts: np.ndarray, limit: float) -> bool:
    """`limit` is of the increase in perplexity, and `counts` has each window's scored tokens."""
    excess = [means["window_losses"] - means["reference_losses"] for means in scored.values()]
    bounds = mean_interval(excess, counts[list(scored)].tolist())
    return bool(bounds and not bounds[0] <= math.log1p(limit) <= bounds[1])
