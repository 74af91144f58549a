"""A journal of an earlier release goes on with its own defaults and keys, so that nothing in it is lost."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ovbench.results.schema import Case
from ovbench.results.store import Record, read_records
from ovbench.system.machine import this_machine

FIRST, CURRENT = 1, 2
_KEYWORDS: dict[int, dict[str, Any]] = {
    FIRST: {"schedule": "rounds", "inference_precision": "f32", "chat": "off"},
    CURRENT: {},
}


def defaults_of(journal: Path) -> int:
    """All its results say the same, so one is read."""
    results = (record.result for path in journal.glob("[!.]*/*/*.json") for record in read_records([path])[0])
    return next((result.labels.defaults for result in results if result.labels), CURRENT)


def under_former_key(
    records: Mapping[str, Record],
    case: Case,
    key_with: Callable[[dict[str, Any], str | None], str],
    baselines: set[str | None],
    seconds: int,
) -> Record | None:
    """Keys once covered the baseline, and for a score `seconds`. `generate` ran on benchmark_app."""
    engines = [None, *["benchmark_app"] * ((case.engine, case.workload) == ("genai", "generate"))]
    salts = [{}, *({"baseline": name, "seconds": seconds} for name in baselines)]
    keys = (key_with(salt, engine) for salt in salts for engine in engines)
    found = [records[key] for key in keys if key in records]
    return max(found, key=lambda record: record.result.created, default=None)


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
