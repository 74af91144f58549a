"""A sweep goes on with the defaults that it began with, so that its old and new cases can be compared."""

from pathlib import Path
from typing import Any

from ovbench.results.store import quick_result
from ovbench.system.machine import this_machine

FIRST, CURRENT = 1, 2
_KEYWORDS: dict[int, dict[str, Any]] = {
    FIRST: {"schedule": "rounds", "inference_precision": "f32", "chat": "off"},
    CURRENT: {},
}


def defaults_of(journal: Path) -> int:
    """All its results say the same, so one is read."""
    results = (quick_result(path) for path in journal.glob("[!.]*/*/*.json"))
    return next((result.labels.defaults for result in results if result and result.labels), CURRENT)


def keywords_of(defaults: int) -> dict[str, Any]:
    return _KEYWORDS[defaults]


def threads_of(defaults: int) -> int | None:
    """Where they differ from today's. They were the cores of one NUMA node."""
    machine = this_machine()
    return (
        max(1, min(machine.usable_cpus, machine.physical_cores // machine.numa_nodes))
        if defaults == FIRST
        else None
    )
