"""The interval of turns, on simulated machines."""

import math
import random

import numpy as np
import pytest
from scipy import stats

from ovbench.results.speedups import is_close_call, verdict
from ovbench.results.statistics import Ratio
from ovbench.results.turn_statistics import ratio_by_turns


def one_round(seeded, gain=0.0, process=0.012, noise=0.03, memory=0.0, bursts=0.0, cycles=64):
    offset, carried, logs = seeded.gauss(gain, process), seeded.gauss(0, noise), []
    for _ in range(cycles):
        carried = memory * carried + math.sqrt(1 - memory**2) * seeded.gauss(0, noise)
        logs.append(offset + carried + (seeded.random() < bursts) * seeded.gauss(0, 1))
    return logs


def misses(ratio):
    return not ratio.low <= 1 <= ratio.high


@pytest.mark.parametrize("rounds", [1, 3])
@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"noise": 0.2, "memory": 0.7},
        {"bursts": 0.3},
        {"process": 0.016},
        {"noise": 0.1, "cycles": 2},
        {"noise": 0.1, "cycles": 8},
    ],
)
def test_equal_variants_are_told_apart_at_most_once_in_twenty_or_so(machine, rounds):
    seeded = random.Random(0)
    assert (
        sum(misses(ratio_by_turns([one_round(seeded, **machine) for _ in range(rounds)])) for _ in range(400))
        <= 36
    )


def test_stopping_at_a_precision_adds_no_false_verdicts():
    seeded, false = random.Random(0), 0
    for _ in range(400):
        rounds = [one_round(seeded, cycles=16) for _ in range(3)]
        while (ratio := ratio_by_turns(rounds)).high / ratio.value > 1.02:
            rounds.append(one_round(seeded, cycles=16))
        false += misses(ratio)
    assert false <= 24


def test_more_rounds_for_close_calls_find_a_small_slowdown_and_no_false_ones():
    def found(gain):
        rounds = [one_round(seeded, gain, cycles=16) for _ in range(3)]
        while is_close_call(ratio := ratio_by_turns(rounds)) and len(rounds) < 8:
            rounds.append(one_round(seeded, gain, cycles=16))
        return misses(ratio)

    seeded = random.Random(0)
    assert sum(found(0) for _ in range(400)) <= 24
    assert sum(found(-0.03) for _ in range(400)) >= 360


def test_with_many_rounds_it_is_students_interval_of_their_trimmed_means():
    seeded = random.Random(0)
    rounds = [one_round(seeded, gain=0.5, process=0.1, noise=0.001) for _ in range(200)]
    expected = stats.ttest_1samp([stats.trim_mean(logs, 0.25) for logs in rounds], 0).confidence_interval()
    assert ratio_by_turns(rounds)[1:] == pytest.approx(tuple(np.exp(expected)), rel=1e-3)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (1.01, 1.2, "faster"),
        (0.8, 0.99, "slower"),
        (0.985, 1.015, "the same within 2%"),
        (1.002, 1.018, "the same within 2%"),
        (0.97, 1.01, "not resolved"),
        (None, None, None),
    ],
)
def test_the_verdicts(low, high, expected):
    assert verdict(Ratio(1.0, low, high)) == expected
