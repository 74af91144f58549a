"""One result's speed against another's, and the verdict that its interval allows."""

import math
import statistics

from ovbench.results.fields import Keys
from ovbench.results.schema import Result, on_kernel
from ovbench.results.statistics import (
    Ratio,
    median_variance,
    paired_speedup,
    student_quantile,
    unpaired_speedup,
)
from ovbench.results.turn_statistics import USUAL_WEIGHT, in_blocks, ratio_by_turns, ratio_of_sums

SAME_WITHIN = 0.02
SAME, NOT_RESOLVED = f"the same within {SAME_WITHIN:.0%}", "not resolved"


def speedup_keys(result: Result, reference: Result | None, phase: str) -> Keys:
    if reference is None or phase not in reference.phases:
        return {}
    paired = Ratio(1.0, 1.0, 1.0) if reference is result else paired_ratio(reference, result, phase)
    ratio = paired or unpaired_speedup(round_times(reference, phase), round_times(result, phase))
    keys = ratio_keys(ratio, result, reference, paired=paired is not None)
    return keys | {"seconds_to_resolve": seconds_to_resolve(ratio, result, phase)}


def ratio_keys(ratio: Ratio, result: Result, reference: Result, *, paired: bool) -> Keys:
    return {
        "baseline": on_kernel(reference.case.variant, reference.case.kernel),
        "baseline_engine": reference.case.engine,
        "speedup": ratio.value,
        "speedup_low": ratio.low,
        "speedup_high": ratio.high,
        "paired": paired,
        "verdict": None if reference is result else verdict(ratio),
    }


def paired_ratio(reference: Result, result: Result, phase: str) -> Ratio | None:
    """The reference's time over the result's. None when the two were not timed together."""
    if (reference.run, reference.schedule) != (result.run, result.schedule):
        return None
    if result.schedule == "rounds":
        noise = _noise_within_rounds(reference, phase) + _noise_within_rounds(result, phase)
        return paired_speedup(round_times(reference, phase), round_times(result, phase), noise)
    theirs = {
        cycle: ms
        for samples in reference.samples(phase)
        for cycle, ms in zip(samples.cycles, samples.turns_ms, strict=True)
    }
    pairs = (
        [
            (theirs[cycle], ms)
            for cycle, ms in zip(samples.cycles, samples.turns_ms, strict=True)
            if cycle in theirs
        ]
        for samples in result.samples(phase)
    )
    if not (rounds := list(filter(None, pairs))):
        return None
    if result.counts_all_tokens(phase):
        return ratio_of_sums([[((before, 1), (after, 1)) for before, after in turns] for turns in rounds])
    return ratio_by_turns([[math.log(before / after) for before, after in turns] for turns in rounds])


def margin(reference: Result, result: Result, phase: str) -> float:
    """Half the 95% interval, as a share: of the speed-up, or for a result against itself, of its latency."""
    times = round_times(result, phase)
    ratio = (
        paired_speedup(times, [1.0] * len(times))
        if reference is result
        else paired_ratio(reference, result, phase)
    )
    return math.sqrt(ratio.high / ratio.low) - 1 if ratio and ratio.low and ratio.high else math.inf


def verdict(speedup: Ratio) -> str | None:
    if speedup.low is None or speedup.high is None:
        return None
    if speedup.low >= 1 - SAME_WITHIN and speedup.high <= 1 + SAME_WITHIN:
        return SAME
    return "faster" if speedup.low > 1 else "slower" if speedup.high < 1 else NOT_RESOLVED


def is_close_call(speedup: Ratio) -> bool:
    """Loose, and near 1. An interval that only just excludes 1 counts, or stopping would favour chance."""
    width = math.log(speedup.high / speedup.value) if speedup.high else 0
    return width > math.log1p(SAME_WITHIN) and abs(math.log(speedup.value)) < 2 * width


def seconds_to_resolve(speedup: Ratio, result: Result, phase: str) -> float | None:
    """In all, were the speed-up to stay as it is. An interval narrows with the root of the time."""
    spent = sum(samples.spent_s or 0 for samples in result.samples(phase))
    if verdict(speedup) != NOT_RESOLVED or not (spent and speedup.high):
        return None
    distance = abs(math.log(speedup.value))
    needed = max(distance, math.log1p(SAME_WITHIN) - distance)
    # Part of the width is only that few samples say little of their noise. That goes with a few more.
    rounds = result.samples(phase)
    known = len(rounds) - 1 + min(USUAL_WEIGHT, sum(len(measured.cycles[1:]) for measured in rounds))
    width = (
        math.log(speedup.high / speedup.value)
        * student_quantile(2 * known + 4)
        / student_quantile(max(1, known))
    )
    return spent * max(2, (width / needed) ** 2)


def round_times(result: Result, phase: str) -> list[float]:
    """Requests that run side by side wait for each other, so their speed is their throughput."""
    if phase == "decode":
        return result.round_latencies(phase)
    return [1 / samples.tokens_per_s for samples in result.samples(phase)]


def observations(result: Result, phase: str) -> list[float]:
    """For an interval against another run: its rounds, or the thirds of a single round of turns."""
    times, (first, *_) = round_times(result, phase), result.samples(phase)
    if len(times) > 1 or not first.turns_ms:
        return times
    usual = statistics.median(first.turns_ms)
    return [times[0] * statistics.median(block) / usual for block in in_blocks(first.turns_ms, 3)]


def _noise_within_rounds(result: Result, phase: str) -> float:
    return statistics.fmean(median_variance(samples.latencies_ms) for samples in result.samples(phase))
