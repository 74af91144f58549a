"""How fast this machine works. Every time that a command announces is some amount of work over these."""

import functools
import time
from collections.abc import Callable

import numpy as np

from ovbench.system.bandwidth import measure_bandwidth
from ovbench.system.machine import usable_cpus

_SECONDS = 0.05  # For each measure.
_MATRIX_SIDE = 768
_STEPS = 20_000


@functools.cache
def products_a_second() -> float:
    """Multiplications of floats in matrices, on all usable CPUs. It stands for work that they can share."""
    side = _MATRIX_SIDE * (1 + usable_cpus() // 16)
    matrix, result = np.ones((side, side), np.float32), np.empty((side, side), np.float32)
    return side**3 / _seconds_of(lambda: np.matmul(matrix, matrix, out=result))


@functools.cache
def steps_a_second() -> float:
    """Of a small loop in Python. It stands for work on one CPU, such as importing, exporting and loading."""
    return _STEPS / _seconds_of(lambda: sum(len(str(step)) for step in range(_STEPS)))


@functools.cache
def bytes_a_second() -> float:
    return measure_bandwidth(usable_cpus())


def seconds_for(*, products: float = 0, steps: float = 0) -> float:
    return (products and products / products_a_second()) + (steps and steps / steps_a_second())


def _seconds_of(work: Callable[[], object]) -> float:
    """The best time, as a moment of other load says nothing of the minutes to come."""
    ends = [time.perf_counter()]
    while len(ends) < 4 or ends[-1] - ends[0] < _SECONDS:
        work()
        ends.append(time.perf_counter())
    return float(np.diff(ends).min())
