"""The CPU packages' energy counters, RAPL. Without access there is no meter."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Meter:
    joules: Callable[[], float]  # Since some moment in the past.
    least_seconds: float  # Shorter spans see too few updates of the counter.


def cpu_meter() -> Meter | None:
    root = Path(os.environ.get("OVBENCH_POWERCAP", "/sys/class/powercap"))
    try:
        # Other zones lie within a package or contain it, and would count twice.
        zones = [
            zone for zone in root.glob("intel-rapl:*") if (zone / "name").read_text().startswith("package")
        ]
        ranges = [int((zone / "max_energy_range_uj").read_text()) for zone in zones]
        last = [int((zone / "energy_uj").read_text()) for zone in zones]
    except (OSError, ValueError):
        return None
    total = 0

    def joules() -> float:
        nonlocal total
        for index, zone in enumerate(zones):
            now = int((zone / "energy_uj").read_text())
            total, last[index] = total + (now - last[index]) % ranges[index], now
        return total / 1e6

    return Meter(joules, 0.1) if zones else None


class Trace:
    """Follows a meter while another program runs, up to the moment at which it prints `end_mark`."""

    def __init__(self, meter: Meter, end_mark: bytes) -> None:
        self._meter = meter
        self._end_mark = end_mark
        self._readings: list[tuple[float, float]] = []
        self._ended = False

    def sample(self, output: bytes) -> None:
        if not self._ended:
            self._readings.append((time.monotonic(), self._meter.joules()))
            self._ended = self._end_mark in output

    def joules_of_last(self, seconds: float) -> float | None:
        if not self._ended or seconds < self._meter.least_seconds:
            return None
        import numpy as np

        times, joules = zip(*self._readings, strict=True)
        return joules[-1] - float(np.interp(times[-1] - seconds, times, joules))
