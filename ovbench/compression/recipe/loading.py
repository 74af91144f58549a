"""Recipes by name or path, with `--set` applied."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ovbench.compression.recipe.schema import Recipe, parse_n_of_m
from ovbench.errors import InputError, suggest
from ovbench.sources.yaml_files import Document
from ovbench.system.files import builtin_folder

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class NamedRecipe:
    name: str
    recipe: Recipe


def available_recipes() -> dict[str, Path]:
    """Built-in recipes, and those in ./recipes, which win."""
    folders = (builtin_folder("recipes"), Path("recipes"))
    found = {path.stem: path for folder in folders for path in folder.glob("*") if path.suffix in _SUFFIXES}
    return dict(sorted(found.items()))


def recipe_name(reference: str) -> str:
    """The name of the variant that a recipe makes."""
    path = Path(reference)
    return path.stem if path.suffix in _SUFFIXES else path.name


def split_hybrid(name: str, built: Collection[str] = ()) -> tuple[str, ...]:
    """`A_B` as its prefill and decode variants, unless something has that very name. Else the name alone."""
    known = {*available_recipes(), *built}
    cuts = (
        (name[:at], name[at + 1 :]) for at, letter in enumerate(name) if letter == "_" and name not in known
    )
    return next((parts for parts in cuts if set(parts) <= known), (name,))


def load_recipes(references: Sequence[str], overrides: Mapping[str, str] | None = None) -> list[NamedRecipe]:
    documents: dict[str, Document] = {}
    for reference in dict.fromkeys(references):
        name = recipe_name(reference)
        if name in documents:
            raise InputError(f"Two recipes are named '{name}', and would share a folder. Rename one.")
        documents[name] = Document.read(_find(reference))
    _apply(overrides or {}, list(documents.values()))
    return [NamedRecipe(name, document.validate(Recipe)) for name, document in documents.items()]


def _find(reference: str) -> Path:
    known = available_recipes()
    if reference in known:
        return known[reference]
    if Path(reference).is_file() or Path(reference).suffix in _SUFFIXES:
        return Path(reference)
    raise InputError(f"Unknown recipe '{reference}'. {suggest(reference, known)}")


def _apply(overrides: Mapping[str, str], documents: list[Document]) -> None:
    settings = dict(overrides)
    if parse_n_of_m(settings.get("prune.pattern", "")):
        settings.setdefault("prune.sparsity", "null")
    # `prune.sparsity` is meant for the recipes that prune, not for the fp32 baseline built with them.
    receivers = {
        key: [
            document for document in documents if key == "calibration" or document.values.get(key) is not None
        ]
        or documents
        for key in (dotted.partition(".")[0] for dotted in settings)
    }
    for key, value in settings.items():
        for document in receivers[key.partition(".")[0]]:
            document.override(key, value)
