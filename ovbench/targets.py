"""What a TARGET means: variants that exist, and those that must be built first."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ovbench.compression.recipe.loading import load_recipes, recipe_name, split_hybrid
from ovbench.compression.variants import BuildOptions, make_variants
from ovbench.engines.base import Candidate
from ovbench.errors import InputError
from ovbench.runtime.manifest import SourceRecord, read_manifest
from ovbench.runtime.variant import Variant, is_variant, variant_folders
from ovbench.sources.cards import CARD_FILE, card_name, find_card, read_card
from ovbench.sources.overrides import SourceOverrides
from ovbench.sources.source import Source, resolve_source
from ovbench.system.console import warn

_DEFAULT_VARIANTS = ("fp32", "w8a8")


@dataclass
class Target:
    reference: str
    model_folder: Path
    folders: list[Path]  # Of the variants to measure, built or not.
    missing: list[str] = field(default_factory=list)  # Recipes.
    known_source: Source | None = None
    hybrids: dict[str, tuple[Path, ...]] = field(default_factory=dict)  # Their prefill and decode variants.

    @property
    def names(self) -> list[str]:
        return [*(folder.absolute().name for folder in self.folders), *self.hybrids]

    @property
    def needed(self) -> list[Path]:
        return list(
            dict.fromkeys([*self.folders, *(part for parts in self.hybrids.values() for part in parts)])
        )

    @property
    def model(self) -> str:
        return self.model_folder.absolute().name

    def source(self) -> Source:
        if self.known_source is None:
            self.known_source = self._find_source()
        return self.known_source

    def is_synthetic(self) -> bool:
        built = (read_manifest(folder) for folder in self.needed)
        return any(manifest and manifest.source.synthetic for manifest in built) or (
            bool(self.missing) and self.source().synthetic
        )

    def configs(self) -> list[dict[str, Any]]:
        built = [Variant.open(folder).config for folder in self.needed if is_variant(folder)]
        return [*built, self.source().config] if self.missing else built

    def build_missing(self, overrides: Mapping[str, str], options: BuildOptions) -> None:
        if self.missing:
            make_variants(self.source(), load_recipes(self.missing, overrides), self.model_folder, options)
        if (overrides or options.calibration) and len(self.missing) < len(self.needed):
            warn(
                "--set and --calibration do not apply to variants that exist. "
                "`ovbench compress --force` rebuilds them."
            )

    def hybrid_candidates(self) -> list[Candidate]:
        return [Candidate.of(*map(Variant.open, parts), name=name) for name, parts in self.hybrids.items()]

    def source_candidate(self, recipes: Sequence[str], unmeasured: Sequence[str] = ()) -> Candidate:
        known = Candidate(self.model, "", {}, recipes=recipes, unmeasured=unmeasured)
        try:
            source = self.source()
        except InputError as error:
            return replace(known, problem=str(error))
        return replace(known, config=source.config, synthetic=source.synthetic, source=source)

    def _find_source(self) -> Source:
        models = self.model_folder.parent
        card = find_card(self.reference, models)
        if card and not read_card(card).hub_id:
            return resolve_source(str(card), models)
        for folder in (*self.folders, *variant_folders(self.model_folder)):
            if manifest := read_manifest(folder):
                return _recorded_source(manifest.source, models)
            if self.folders == [folder] and is_variant(folder):
                break  # A foreign folder's neighbours say nothing about it.
        if card:
            return resolve_source(str(card), models)
        raise InputError(
            f"The checkpoint behind {self.reference} is not known. Give its Hub id or folder as a TARGET."
        )


def resolve_target(
    reference: str, recipes: Sequence[str], models: Path, source_overrides: SourceOverrides
) -> Target:
    path = Path(reference).expanduser()
    if path.suffix == ".xml" and path.is_file():
        path = path.parent
    if is_variant(path):
        if recipes or source_overrides:
            raise InputError(
                f"{reference} is a variant already. "
                "With --recipe, --synthetic or model.layers, give its model folder or source."
            )
        return Target(reference, path.absolute().parent, [path])
    siblings = [variant.name for variant in variant_folders(path.parent)] if not path.exists() else []
    if siblings and len(split_hybrid(path.name, siblings)) == 2:
        return resolve_target(str(path.parent), [path.name], models, source_overrides)
    if not path.exists() and len(path.parts) == 1 and variant_folders(models / path):
        path = models / path
    source: Source | None = None
    listed: Sequence[str] = ()
    if card := find_card(reference, models):
        is_model_folder = (path / CARD_FILE).exists() or (
            path.suffix not in (".yaml", ".yml") and len(path.parts) > 1
        )
        folder = path if is_model_folder else models / card_name(card)
        listed = read_card(card).variants
    elif variant_folders(path) and not (path / "config.json").exists():
        folder = path
    else:
        source = source_overrides.resolve(reference, models)
        folder = models / source.name
    if source_overrides and not source:
        source = (
            source_overrides.resolve(reference, models)
            if card
            else source_overrides.apply(Target(reference, folder, []).source())
        )
        folder = folder.parent / source.name if source.layers else folder
    built = [variant.name for variant in variant_folders(folder)]
    target = Target(reference, folder, [], [], source)
    chosen = (
        recipes or [*listed, *built] or (("keep",) if target.source().is_quantized() else _DEFAULT_VARIANTS)
    )
    for wanted in dict.fromkeys(chosen):
        parts = {part if part in built else recipe_name(part): part for part in split_hybrid(wanted, built)}
        target.missing += [
            part for name, part in parts.items() if name not in built and part not in target.missing
        ]
        if wanted in parts.values():
            target.folders += [folder / name for name in parts]
        else:
            target.hybrids[wanted] = tuple(folder / part for part in split_hybrid(wanted, built))
    if source:
        _require_built_from(source, target.needed)
    return target


def source_of(variant: Variant, models: Path) -> Source:
    """What a variant was built from, if that is still as it was."""
    assert variant.manifest
    source = _recorded_source(variant.manifest.source, models)
    if source.content_hash != variant.manifest.source.sha256:
        raise InputError(
            f"{source.reference} has changed since the variant was built. Rebuild it with --force."
        )
    return source


def _recorded_source(made: SourceRecord, models: Path) -> Source:
    return SourceOverrides(made.synthetic, made.layers, made.revision).resolve(made.reference, models)


def _require_built_from(source: Source, folders: Sequence[Path]) -> None:
    """Two sources can share a name, and a checkpoint can change after its variants were built."""
    manifests = {folder: manifest for folder in folders if (manifest := read_manifest(folder))}
    content = source.content_hash if manifests else None
    for folder, manifest in manifests.items():
        if manifest.source.sha256 != content:
            raise InputError(
                f"{folder} was built from other weights than {source.reference} has now. Give that folder as "
                "the TARGET, rebuild it with `ovbench compress --force`, or choose another --out."
            )
