"""What a TARGET means: a model, and the folders of its variants, built or not."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from ovbench.artifacts.artifact import Checkpoint, Variants
from ovbench.artifacts.llama.gguf_file import gguf_folders, read_record
from ovbench.artifacts.locks import held
from ovbench.artifacts.manifest import SourceRecord, read_manifest
from ovbench.artifacts.variant import Variant, is_variant, variant_folders
from ovbench.compression.recipe.differences import changes_from_builtin
from ovbench.compression.recipe.loading import is_recipe, recipe_name, split_hybrid
from ovbench.models.cards import CARD_FILE, card_name, card_reference, find_card, read_card
from ovbench.models.overrides import SourceOverrides
from ovbench.models.sizes import require_plausible
from ovbench.models.source import Source, resolve_source
from ovbench.system.errors import InputError
from ovbench.system.files import telling_end
from ovbench.system.model_files import description_hash

_DEFAULT_VARIANTS = ("fp32", "w8a8")


@dataclass
class Target:
    reference: str
    model_folder: Path
    folders: list[Path]  # Of the variants to measure, built or not.
    recipes: dict[str, str] = field(default_factory=dict)  # Those that were named, by their variant's name.
    known_source: Source | None = None
    hybrids: dict[str, tuple[Path, ...]] = field(default_factory=dict)  # Their prefill and decode variants.

    card: Path | None = None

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

    def made_from(self) -> Iterator[SourceRecord]:
        """What its variants and GGUF files record, its own variants first."""
        for folder in (*self.folders, *variant_folders(self.model_folder)):
            if manifest := read_manifest(folder):
                yield manifest.source
            elif self.folders == [folder] and is_variant(folder):
                return  # A foreign folder's neighbours say nothing about it.
        yield from (record.source for record in map(read_record, gguf_folders(self.model_folder)) if record)

    def variants_model(self) -> str:
        """The name in its variants' rows, which stays when their folder is renamed."""
        return next((Variant.open(folder).model for folder in self.needed if is_variant(folder)), self.model)

    def source_to_match(self, made: SourceRecord) -> Source | None:
        """The source that was named, or that of a card where it may no longer be what `made` records."""
        if self.known_source or self.card is None:
            return self.known_source
        card, reference, models = read_card(self.card), card_reference(self.card), self.model_folder.parent
        is_users = Path(reference).is_absolute()  # A built-in card may only share its name with a checkpoint.
        is_from_card = made.reference == reference or (is_users and not made.revision)
        if card.config and made.synthetic and is_from_card:
            return SourceOverrides(True, made.layers).resolve(str(self.card), models)
        if card.hub_id and is_users and made.reference != card.hub_id:
            return SourceOverrides().resolve(str(self.card), models)
        return None

    def variants(self, holding: ExitStack) -> Iterator[Variants]:
        """Its variants and hybrids, verified. They cannot be replaced until `holding` closes."""
        variants = {folder: holding.enter_context(held(folder)) for folder in self.needed}
        for name, parts in (*((None, (folder,)) for folder in self.folders), *self.hybrids.items()):
            chosen = [variants[part] for part in parts]
            changes = [
                f"{part.name}: {found}" if name else found
                for part in chosen
                if (found := changes_from_builtin(part))
            ]
            yield replace(Variants.of(*chosen, name=name), recipe_changes="; ".join(changes) or None)

    def checkpoint(self, recipes: Sequence[str], unmeasured: Sequence[str] = ()) -> Checkpoint:
        known = Checkpoint(self.model, "", {}, recipes=recipes, unmeasured=unmeasured)
        try:
            source = self.source()
        except InputError as error:
            return replace(known, problem=str(error))
        require_plausible(source.config, source.name)
        return replace(known, config=source.config, synthetic=source.synthetic, source=source)

    def _find_source(self) -> Source:
        models = self.model_folder.parent
        card = find_card(self.reference, models)
        if card and not read_card(card).hub_id:
            return resolve_source(str(card), models)
        if made := next(self.made_from(), None):
            return recorded_source(made, models)
        if card:
            return resolve_source(str(card), models)
        raise InputError(
            f"The checkpoint behind {self.reference} is not known. Give its Hub id or folder as a TARGET."
        )


def resolve_targets(
    recipes: Mapping[str, Sequence[str]], models: Path, source_overrides: SourceOverrides
) -> list[Target]:
    """`recipes` has each reference.

    Different checkpoints of one name each get a model folder, such as run1-final and run2-final.
    """
    targets = [resolve_target(*asked, models, source_overrides) for asked in recipes.items()]
    for index, target in enumerate(found := list(targets)):
        if not (source := target.known_source) or target.card:
            continue
        namesakes = [
            candidate.known_source for candidate in found if candidate.model_folder == target.model_folder
        ]
        others = [namesake.reference for namesake in namesakes if namesake and not _is_same(namesake, source)]
        if others and source.reference != next((made.reference for made in target.made_from()), None):
            *place, _ = telling_end(source.reference, others).lower().split("/")
            name = "-".join([*filter(None, place), source.name])
            asked = (target.reference, recipes[target.reference])
            targets[index] = resolve_target(*asked, models, source_overrides, name)
    return targets


def _is_same(one: Source, other: Source) -> bool:
    if one.reference == other.reference or one.content_hash != other.content_hash:
        return one.reference == other.reference
    return one.synthetic or description_hash(one.checkpoint) == description_hash(other.checkpoint)


def resolve_target(
    reference: str,
    recipes: Sequence[str],
    models: Path,
    source_overrides: SourceOverrides,
    folder_name: str = "",
) -> Target:
    if "://" in reference:
        raise InputError("Only `ovbench run` takes a URL, of a server. Give a folder, a Hub id or a card.")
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
    if not path.exists() and len(path.parts) == 1 and _is_model_folder(models / path):
        path = models / path
    source: Source | None = None
    listed: Sequence[str] = ()
    if card := find_card(reference, models):
        is_model_folder = (path / CARD_FILE).exists() or (
            path.suffix not in (".yaml", ".yml") and len(path.parts) > 1
        )
        folder = path if is_model_folder else models / card_name(card)
        listed = read_card(card).variants
    elif _is_model_folder(path) and not (path / "config.json").exists():
        folder = path
    else:
        source = source_overrides.resolve(reference, models)
        folder = models / (folder_name or source.name)
    if source_overrides and not source:
        source = (
            source_overrides.resolve(reference, models)
            if card
            else source_overrides.apply(Target(reference, folder, []).source())
        )
        folder = folder.parent / source.name if source.layers else folder
    built = [variant.name for variant in variant_folders(folder)]
    target = Target(reference, folder, [], {}, source, card=card)
    chosen = (
        recipes or [*listed, *built] or (("keep",) if target.source().is_quantized() else _DEFAULT_VARIANTS)
    )
    for wanted in dict.fromkeys(chosen):
        parts = split_hybrid(wanted, built)
        names = [part if part in built else recipe_name(part) for part in parts]
        for name, part in zip(names, parts, strict=True):
            is_named = wanted in (*recipes, *listed) and is_recipe(part)
            if (is_named or name not in built) and target.recipes.setdefault(name, part) != part:
                raise InputError(f"Two recipes are named '{name}', and would share a folder. Rename one.")
        if len(parts) > 1:
            target.hybrids["_".join(names)] = tuple(folder / name for name in names)
        elif folder / names[0] not in target.folders:
            target.folders.append(folder / names[0])
    return target


def _is_model_folder(path: Path) -> bool:
    return bool(variant_folders(path) or gguf_folders(path))


def source_of(made: SourceRecord, models: Path) -> Source:
    """What a variant was built from, if that is still as it was."""
    source = recorded_source(made, models)
    if source.content_hash != made.sha256:
        raise InputError(
            f"{source.reference} has changed since the variant was built. Rebuild it with --force."
        )
    return source


def recorded_source(made: SourceRecord, models: Path) -> Source:
    return SourceOverrides(made.synthetic, made.layers, made.revision).resolve(made.reference, models)
