"""What must be built for a target: what is missing, and with --force what no longer matches."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovbench.artifacts.llama.library import missing_extra
from ovbench.artifacts.manifest import read_manifest
from ovbench.artifacts.variant import Variant, is_variant
from ovbench.bench.targets.ggufs import folder_for, missing_types, stored_file
from ovbench.bench.targets.target import Target
from ovbench.compression.following import follow_source
from ovbench.compression.recipe.differences import conflicts, spelt
from ovbench.compression.recipe.loading import NamedRecipe, name_recipe, read_recipe
from ovbench.compression.recipe.overrides import share_out
from ovbench.compression.settings import Building
from ovbench.compression.to_gguf.build import make_gguf_files
from ovbench.compression.variants import BuildOptions, make_variants, warn_of_idle_calibration
from ovbench.system.console import say
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.yaml_files import Document


@dataclass(frozen=True)
class Order:
    target: Target
    recipes: list[NamedRecipe]  # To be built.
    gguf_types: Mapping[str, Path] = field(default_factory=dict)  # Likewise, with their folders.

    def is_synthetic(self) -> bool:
        kept = any(variant.synthetic for variant in self._kept())
        return kept or (bool(self.recipes) and self.target.source().synthetic)

    def configs(self) -> list[dict[str, Any]]:
        kept = [variant.config for variant in self._kept()]
        return [*kept, self.target.source().config] if self.recipes else kept

    def build(self, building: Building, *, for_sweep: bool = False) -> None:
        if self.recipes:
            options = BuildOptions(
                building.calibration, building.force, building.trust_remote_code, for_sweep, building.chat
            )
            make_variants(self.target.source(), self.recipes, self.target.model_folder, options)
        if self.gguf_types:
            make_gguf_files(self.target.source(), self.gguf_types, building, for_sweep)

    def build_what_suits(self, building: Building) -> dict[str, str]:
        """Returns the error of each recipe that could not be built."""
        try:
            self.build(building)
        except OvbenchError as error:
            if len(self.recipes) == 1:
                return {self.recipes[0].name: str(error)}
            alone = (replace(self, recipes=[named]).build_what_suits(building) for named in self.recipes)
            return {name: error for errors in alone for name, error in errors.items()}
        return {}

    def all_recipes(self) -> list[NamedRecipe]:
        """Of its variants, built or not. One that ovbench did not build has none."""
        due = {named.name: named for named in self.recipes}
        found = (due.get(_name(folder)) or _stored_recipe(folder) for folder in self.target.folders)
        return list(filter(None, found))

    def _kept(self) -> list[Variant]:
        built = {named.name for named in self.recipes}
        return [Variant.open(folder) for folder in self.target.needed if _name(folder) not in built]


def asked_recipes(targets: Sequence[Target], building: Building) -> list[dict[str, NamedRecipe]]:
    """For each target, by variant. One whose recipe was not named starts from the settings that it has."""
    documents = [_documents(target, with_stored=bool(building.recipe_overrides)) for target in targets]
    # Told apart only where they differ, so that one recipe on several models counts as one.
    every = {
        name if documents[0].get(name, named).values == named.values else f"{target.model}/{name}": named
        for target, of_target in zip(targets, documents, strict=True)
        for name, named in of_target.items()
    }
    shares = share_out(building.recipe_overrides, every)
    asked = [
        {
            name: name_recipe(name, named, shares.get(f"{target.model}/{name}", shares.get(name, {})))
            for name, named in of_target.items()
        }
        for target, of_target in zip(targets, documents, strict=True)
    ]
    warn_of_idle_calibration([named for recipes in asked for named in recipes.values()], building)
    return asked


def order_for(target: Target, asked: Mapping[str, NamedRecipe], building: Building) -> Order:
    """Raises InputError for a stored variant that is not what was asked for, unless it is to be replaced."""
    recipes, source = [], target.known_source
    outdated = follow_source(source, target.model_folder) if source else {}
    for folder in target.needed:
        name = _name(folder)
        if is_variant(folder):
            mismatch = outdated.get(name) or _mismatch(folder, target, asked.get(name), building)
            if not mismatch:
                continue
            named = asked.get(name) or _stored_recipe(folder)
            if not (building.force and named):
                raise InputError(
                    f"{mismatch} Pass --force to build it again, or give its folder to measure it as it is."
                )
            say(f"{mismatch} It is built again.")
            recipes.append(named)
        else:
            recipes.append(asked[name])
    return Order(target, recipes)


def gguf_maker(reference: str, building: Building) -> Callable[[], list[Path]]:
    """For `compress`: it refuses at once what it can, and makes the files when it is called."""
    if reason := missing_extra() or (not reference and "Give the SOURCE of the GGUF files."):
        raise InputError(reason)
    source = building.source_overrides.resolve(reference, building.out)
    target = Target(reference, building.out / source.name, [], known_source=source)
    missing = missing_types(target, building.gguf, building)

    def make() -> list[Path]:
        Order(target, [], missing).build(building)
        return [stored_file(folder_for(target, gguf_type, building)) for gguf_type in building.gguf]

    return make


def _mismatch(folder: Path, target: Target, named: NamedRecipe | None, building: Building) -> str | None:
    try:
        variant = Variant.open(folder)
        if building.force:
            variant.verify()
    except InputError as error:
        if not building.force:
            raise
        return str(error).partition(". ")[0] + "."
    manifest = variant.manifest
    if manifest is None:
        if named and (named.is_users_file or named.overrides):
            raise InputError(
                f"{folder} was not built by ovbench, so it does not follow that recipe. "
                "Move it away, or give the recipe another name."
            )
        return None
    source = target.source_to_match(manifest.source)
    if source and source.content_hash != manifest.source.sha256:
        target.known_source = source
        return f"{folder} was built from other weights than {source.reference} has now."
    if named and (changed := conflicts(variant, named)):
        return f"{folder} was built with another recipe ({spelt(changed)})."
    if (text := manifest.calibration) and building.names_other_text(text.sha256):
        return f"{folder} was calibrated on other text ({text.name})."
    return None


def _documents(target: Target, *, with_stored: bool) -> dict[str, Document]:
    stored = {_name(folder): _stored_document(folder) for folder in target.needed if with_stored}
    named = {name: read_recipe(reference) for name, reference in target.recipes.items()}
    return {name: document for name, document in stored.items() if document} | named


def _stored_document(folder: Path) -> Document | None:
    manifest = read_manifest(folder)
    return Document(f"{folder}'s recipe", manifest.recipe) if manifest else None


def _stored_recipe(folder: Path) -> NamedRecipe | None:
    document = _stored_document(folder)
    return name_recipe(_name(folder), document, {}) if document else None


def _name(folder: Path) -> str:
    return folder.absolute().name
