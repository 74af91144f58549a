"""Recipes by name or path, with `--set` applied."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ovbench.compression.recipe.overrides import Overrides, overridden, share_out
from ovbench.compression.recipe.schema import Recipe
from ovbench.system.errors import InputError, as_known, suggest
from ovbench.system.files import builtin_folder
from ovbench.system.yaml_files import Document

_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class NamedRecipe:
    name: str
    recipe: Recipe
    overrides: Overrides = field(default_factory=dict)  # Those of --set that reached it.
    is_users_file: bool = False


def available_recipes() -> dict[str, Path]:
    """Built-in recipes, and those in ./recipes, which win."""
    folders = (builtin_folder("recipes"), Path("recipes"))
    found = {path.stem: path for folder in folders for path in folder.glob("*") if path.suffix in _SUFFIXES}
    return dict(sorted(found.items()))


def builtin_recipe(name: str) -> Recipe | None:
    path = builtin_folder("recipes") / f"{name}.yaml"
    return Document.read(path).validate(Recipe) if path.is_file() else None


def recipe_name(reference: str) -> str:
    """The name of the variant that a recipe makes."""
    path = Path(reference)
    if path.suffix.lower() in _SUFFIXES:
        return path.stem
    return as_known(path.name, available_recipes()) if path.name == reference else path.name


def is_recipe(reference: str) -> bool:
    known = available_recipes()
    return as_known(reference, known) in known or Path(reference).suffix.lower() in _SUFFIXES


def split_hybrid(name: str, built: Collection[str] = ()) -> tuple[str, ...]:
    """`A_B` as its prefill and decode variants, unless something has that very name. Else the name alone."""
    known = [*built, *available_recipes()]
    whole = as_known(name, known)
    cuts = (
        (as_known(name[:at], known), as_known(name[at + 1 :], known))
        for at, letter in enumerate(name)
        if letter == "_" and whole not in known
    )
    return next((parts for parts in cuts if set(parts) <= set(known)), (whole,))


def load_recipes(references: Sequence[str], overrides: Mapping[str, str] | None = None) -> list[NamedRecipe]:
    """All that one command names, as `--set` depends on them all."""
    names = [recipe_name(reference) for reference in dict.fromkeys(references)]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"Two recipes are named '{name}', and would share a folder. Rename one.")
    documents = {reference: read_recipe(reference) for reference in references}
    shares = share_out(overrides or {}, documents)
    return [
        name_recipe(name, documents[document], shares[document])
        for name, document in zip(names, documents, strict=True)
    ]


def name_recipe(name: str, document: Document, overrides: Overrides) -> NamedRecipe:
    path = Path(document.name)
    is_users_file = path.is_file() and path.resolve().parent != builtin_folder("recipes").resolve()
    return NamedRecipe(name, overridden(document, overrides), overrides, is_users_file)


def read_recipe(reference: str) -> Document:
    known = available_recipes()
    if path := known.get(as_known(reference, known)):
        return Document.read(path)
    if Path(reference).is_file() or is_recipe(reference):
        return Document.read(Path(reference))
    raise InputError(f"Unknown recipe '{reference}'. {suggest(reference, known)}")
