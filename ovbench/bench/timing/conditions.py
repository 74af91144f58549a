"""What else the machine did while a case was timed."""

import os
import time

import psutil

from ovbench.results.schema import Conditions


class Watch:
    def __init__(self) -> None:
        self._started = _totals()

    def conditions(self) -> Conditions:
        offered, busy, stolen, ours = (now - then for now, then in zip(_totals(), self._started, strict=True))
        return Conditions(
            other_load=round(max(0, busy - ours) / offered, 3), steal=round(stolen / offered, 3)
        )


def _totals() -> tuple[float, float, float, float]:
    """CPU seconds on the CPUs that this process may use. Its children count once they have ended."""
    every = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(every))
    cpus = [every[index] for index in allowed if index < len(every)] or every
    return (
        time.monotonic() * len(cpus),
        sum(cpu.user + cpu.system + getattr(cpu, "nice", 0) for cpu in cpus),
        sum(getattr(cpu, "steal", 0) for cpu in cpus),
        sum(os.times()[:4]),
    )
