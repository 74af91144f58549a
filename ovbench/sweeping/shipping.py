"""Carries a sweep's own files to a Ray worker, and its results back, where no file system is shared."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ovbench.artifacts.llama.gguf_file import parts_of
from ovbench.sweeping.plan import Entry
from ovbench.sweeping.subjects import recipe_file
from ovbench.system.files import builtin_folder, hash_json, write_atomically

LARGEST_SHIPPED = (
    1 << 30
)  # A larger checkpoint, or a split GGUF file, must lie at the same path on the workers.

Files = dict[str, bytes]  # By relative path.
Parcel = dict[str, Files]  # By the path on the driver.


def pack_inputs(entries: Iterable[Entry], keywords: Mapping[str, Any]) -> Parcel:
    references = {keywords.get(name) or "" for name in ("calibration", "prompts")}
    for entry in entries:
        scoring = entry.keywords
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
        if path
        and len(parts_of(path)) == 1
        and sum(file.stat().st_size for file in _files_under(path)) <= LARGEST_SHIPPED
    }


def unpack_inputs(parcel: Parcel, folder: Path) -> dict[str, str]:
    """Where each reference lies now."""
    moved = {}
    for reference, files in parcel.items():
        place = folder / hash_json(reference)[:12]
        write_tree(files, place)
        first = Path(next(iter(files)))
        moved[reference] = str(place / (first if len(files) == 1 else first.parts[0]))
    return moved


def relocated(entry: Entry, moved: Mapping[str, str]) -> Entry:
    references = tuple(moved.get(reference, reference) for reference in entry.variants.references)
    if (demand := entry.planned.demand) and demand.prompts:
        demand = dataclasses.replace(demand, prompts=_relocate(demand.prompts, moved))
    return dataclasses.replace(
        entry,
        keywords=relocated_keywords(entry.keywords, moved),
        planned=dataclasses.replace(entry.planned, demand=demand),
        model=dataclasses.replace(
            entry.model, reference=moved.get(entry.model.reference, entry.model.reference)
        ),
        variants=dataclasses.replace(entry.variants, references=references),
    )


def relocated_keywords(keywords: dict[str, Any], moved: Mapping[str, str]) -> dict[str, Any]:
    texts = {
        name: _relocate(keywords[name], moved)
        for name in ("data", "calibration", "prompts")
        if name in keywords
    }
    return (
        keywords
        | texts
        | ({"tasks": [_relocate(task, moved) for task in keywords["tasks"]]} if "tasks" in keywords else {})
    )


def _relocate(reference: str, moved: Mapping[str, str]) -> str:
    file, mark, column = reference.partition("#")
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
