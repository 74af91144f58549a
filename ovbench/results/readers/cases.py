"""Other tools' rows as cases: what tells each from the others, and which may be compared."""

import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path

from ovbench.results.fields import Keys
from ovbench.results.readers.common import OWN_SETTINGS, SETTINGS, UNNAMED
from ovbench.results.schema import CASE_KEYS

_CASE = (
    *CASE_KEYS,
    "other_settings",
    "machine",
    "gpu",
    "synthetic",
    "tool",
    "phase",
    "task",
    "metric",
    "task_settings",
)
_OF_THE_VARIANT = ("variant", "inference_precision")
_WORK = tuple(key for key in _CASE if key not in _OF_THE_VARIANT)


def settle_cases(rows: Sequence[Keys], baseline: str | None) -> None:
    """Afterwards no two are the same case. A setting shows in `extra_args` only where rows differ in it."""
    for alike in _alike(rows, _CASE):
        _name_by_folder(alike)
    if baseline:
        _add_speedups(rows, baseline)
    for alike in _alike(rows, ("tool", "model", "machine")):
        _show_differences(alike, SETTINGS)
    for alike in _alike(rows, _CASE):
        _show_differences(alike, OWN_SETTINGS)
    for alike in _alike(rows, _CASE):
        _mark(alike, "file", _shortest_paths(alike))
    for alike in _alike(rows, _CASE):
        _mark(alike, "repeat", [str(number) for number in range(1, len(alike) + 1)])
    for row in rows:
        row.pop(SETTINGS, None), row.pop(OWN_SETTINGS, None)


def _alike(rows: Iterable[Keys], keys: Sequence[str]) -> list[list[Keys]]:
    return [group for group in _grouped(rows, lambda row: tuple(map(row.get, keys))) if len(group) > 1]


def _grouped(rows: Iterable[Keys], key: Callable[[Keys], Hashable]) -> Iterable[list[Keys]]:
    groups: dict[Hashable, list[Keys]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups.values()


def _name_by_folder(rows: Sequence[Keys]) -> None:
    folders = [str(Path(path).parent) for path in _shortest_paths(rows)]
    if rows[0]["variant"] == UNNAMED and len(set(folders)) > 1:
        for row, folder in zip(rows, folders, strict=True):
            row["variant"] = UNNAMED if folder == "." else folder


def _shortest_paths(rows: Sequence[Keys]) -> list[str]:
    paths = [Path(row["result"]).absolute() for row in rows]
    shared = os.path.commonpath([path.parent for path in paths])
    return [str(path.relative_to(shared)) for path in paths]


def _show_differences(rows: Sequence[Keys], kind: str) -> None:
    for name in dict.fromkeys(name for row in rows for name in row.get(kind, ())):
        _mark(rows, name, [row.get(kind, {}).get(name) for row in rows])


def _mark(rows: Sequence[Keys], name: str, values: Sequence[str | None]) -> None:
    for row, value in zip(rows, values, strict=True) if len(set(values)) > 1 else ():
        if value:
            row["extra_args"] = f"{row['extra_args'] or ''} {name}={value}".lstrip()


def _add_speedups(rows: Sequence[Keys], baseline: str) -> None:
    """Only between rows whose settings all agree, and that share a machine or at least a file."""

    def conditions(row: Keys) -> Hashable:
        return (
            *map(row.get, _WORK),
            row["machine"] or row["result"],
            *sorted(row.get(SETTINGS, {}).items(), key=str),
        )

    for alike in _grouped((row for row in rows if row["tokens_per_s"]), conditions):
        references = [row for row in alike if row["variant"] == baseline]
        for row in alike if references else ():
            near = [
                reference for reference in references if reference["result"] == row["result"]
            ] or references
            reference = row if row["variant"] == baseline else near[-1]
            row |= {
                "baseline": baseline,
                "baseline_engine": reference["engine"],
                "speedup": row["tokens_per_s"] / reference["tokens_per_s"],
                "paired": False,
            }
