"""Carries a sweep's own files to a Ray worker, and its results back, where no file system is shared."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from ovbench.files import builtin_folder, hash_json, write_atomically
from ovbench.sweep.matrix import Matrix
from ovbench.sweep.plan import Entry
from ovbench.sweep.subjects import recipe_file

LARGEST_SHIPPED = 1 << 30  # A larger checkpoint must lie at the same path on the workers.

Files = dict[str, bytes]  # By relative path.
Parcel = dict[str, Files]  # By the path on the driver.


def pack_inputs(entries: Iterable[Entry], settings: Matrix) -> Parcel:
    references = {settings.calibration or ""}
    for entry in entries:
        scoring = json.loads(entry.point.evaluation or "{}")
        references |= {
            entry.model.reference,
            scoring.get("data", ""),
            *scoring.get("tasks", ()),
            *entry.variants.references,
        }
    paths = {reference: _local_path(reference) for reference in references}
    return {
        reference.partition("#")[0]: read_tree(
            path, path.parent.parent if path.name == "model.yaml" else path.parent
        )
        for reference, path in paths.items()
        if path and sum(file.stat().st_size for file in _files_under(path)) <= LARGEST_SHIPPED
    }


def unpack_inputs(parcel: Parcel, folder: Path) -> dict[str, str]:
    """Where each reference lies now."""
    moved = {}
    for reference, files in parcel.items():
        own = folder / hash_json(reference)[:12]
        write_tree(files, own)
        first = Path(next(iter(files)))
        moved[reference] = str(own / (first if len(files) == 1 else first.parts[0]))
    return moved


def relocated(entry: Entry, moved: Mapping[str, str]) -> Entry:
    point = entry.point
    if point.evaluation:
        scoring = json.loads(point.evaluation)
        scoring |= {
            "data": relocate(scoring.get("data"), moved),
            "tasks": [relocate(task, moved) for task in scoring.get("tasks", ())],
        }
        point = point._replace(evaluation=json.dumps(scoring))
    references = tuple(moved.get(reference, reference) for reference in entry.variants.references)
    return dataclasses.replace(
        entry,
        point=point,
        model=dataclasses.replace(
            entry.model, reference=moved.get(entry.model.reference, entry.model.reference)
        ),
        variants=dataclasses.replace(entry.variants, references=references),
    )


def relocate(reference: str | None, moved: Mapping[str, str]) -> str | None:
    file, mark, column = (reference or "").partition("#")
    return f"{moved[file]}{mark}{column}" if file in moved else reference


def read_tree(path: Path, start: Path) -> Files:
    return {str(file.relative_to(start)): file.read_bytes() for file in _files_under(path)}


def write_tree(files: Files, folder: Path) -> None:
    for name, content in files.items():
        path = folder / name
        if not path.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"{name} would lie outside {folder}")
        if not path.exists() or path.read_bytes() != content:
            write_atomically(path, content, executable=path.suffix == ".bash")


def _local_path(reference: str) -> Path | None:
    """Built-in recipes and cards, Hub ids and lm-eval's tasks are found on the worker."""
    path = Path(reference.partition("#")[0])
    if not path.is_absolute():
        path = recipe_file(reference)
        return path if path.is_file() and path.parent != builtin_folder("recipes").absolute() else None
    return path if path.exists() else None


def _files_under(path: Path) -> list[Path]:
    visible = (
        file
        for file in sorted(path.rglob("*"))
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    return [path] if path.is_file() else [file for file in visible if file.is_file()]
