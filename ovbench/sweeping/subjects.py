"""What a sweep's models and recipes are, as far as that is known without loading a library or the network."""

import itertools
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ovbench.artifacts.artifact import Artifact, Checkpoint, Gguf, Variants
from ovbench.artifacts.graph_set import KERNELS, LEAST_ZEROS
from ovbench.artifacts.llama.gguf_file import is_gguf, parts_of
from ovbench.artifacts.variant import variant_folders
from ovbench.bench.targets.ggufs import given_files
from ovbench.compression.recipe.loading import (
    NamedRecipe,
    available_recipes,
    name_recipe,
    read_recipe,
    recipe_name,
    split_hybrid,
)
from ovbench.compression.recipe.overrides import share_out
from ovbench.compression.to_gguf.build import expected_bytes
from ovbench.compression.to_gguf.types import refusal
from ovbench.models.adapters import base_of, is_adapter
from ovbench.models.cards import builtin_cards, card_name, card_reference, find_card, read_card
from ovbench.models.config import layer_count_key
from ovbench.models.overrides import SourceOverrides
from ovbench.models.sizes import Sizes
from ovbench.models.text_model import text_part
from ovbench.system.errors import InputError, suggest
from ovbench.system.files import read_json_object
from ovbench.system.yaml_files import Document


@dataclass(frozen=True)
class Model:
    reference: str
    name: str
    config: dict[str, Any]  # Empty when it is not at hand.
    synthetic: bool = False
    problem: str | None = None
    file: Gguf | None = None  # Where it is a GGUF file.


@dataclass(frozen=True)
class Weights:
    """One recipe, the two of a hybrid, or a GGUF type."""

    references: tuple[str, ...] = ()
    parts: tuple[NamedRecipe, ...] = ()
    gguf: str | None = None

    @property
    def reference(self) -> str:
        """As --recipe takes it. A hybrid's variants are built first, and then go by their names."""
        return self.references[0] if len(self.parts) == 1 else self.name

    @property
    def name(self) -> str:
        return self.gguf or "_".join(part.name for part in self.parts)


def artifacts_of(model: Model, variants: Weights) -> list[Artifact]:
    """Unbuilt. A recipe's name also stands for the source in that type."""
    recipes, sizes = [part.recipe for part in variants.parts], Sizes.of(model.config)
    if variants.gguf:
        size = expected_bytes(sizes, variants.gguf) if sizes and not model.file else None
        problem = model.problem or refusal(model.config)
        return [model.file or Gguf(model.name, variants.gguf, model.config, model.synthetic, size, problem)]
    last = recipes[-1]
    is_pruned = bool(last.prune and last.prune.sparsity >= LEAST_ZEROS)
    named, bits = last.runtime.kernel if last.runtime else None, last.scheme.integer_bits
    is_unknown = any(recipe.scheme.keeps_checkpoint for recipe in recipes)
    size = sum(sizes.variant_bytes(recipe.scheme.widths()) for recipe in recipes) if sizes else None
    known = (model.name, variants.name, model.config, model.synthetic, size, model.problem)
    built = Variants(
        *known,
        count=len(recipes),
        our_kernel=named or ("sparse" if is_pruned and bits == 8 else None),
        possible_kernels=KERNELS if is_unknown or (bits and is_pruned) else KERNELS[: 2 if bits else 1],
    )
    return [built, Checkpoint(*known, recipes=[variants.name], unmeasured=[variants.name])]


def located(reference: str, beside: Path) -> str:
    """A path may be relative to the sweep file or to the current folder. Anything else stays as it is."""
    file, mark, column = reference.partition("#")
    found = next((path for path in (beside / file, Path(file).expanduser()) if file and path.exists()), None)
    return f"{found.absolute()}{mark}{column}" if found else reference


def describe_models(
    given: Iterable[str], types: Iterable[str], beside: Path, models: Path, source_overrides: SourceOverrides
) -> dict[str, Model]:
    """Of all the models of a file, which also makes these GGUF `types`."""
    paths = {named: parts_of(Path(located(named, beside)))[0] for named in given}
    found = {
        path: _describe_model(path, beside, models, source_overrides)
        for path in paths
        if not is_gguf(paths[path])
    }
    for one, other in itertools.combinations(found.values(), 2):
        is_twin = one.name == other.name and one.reference != other.reference
        if is_twin and not any(
            variant_folders(Path(side.reference)) or find_card(side.reference, models)
            for side in (one, other)
        ):
            raise InputError(
                f"{one.reference} and {other.reference} are both named {one.name}, and would share a folder. "
                "Rename one, or give a link to it that has another name."
            )
    taken = set(itertools.product((model.name for model in found.values()), types))
    files = given_files(filter(Path.exists, filter(is_gguf, paths.values())), taken)
    for key, path in paths.items():
        if file := files.get(path.resolve()):
            found[key] = Model(str(path.absolute()), file.model, file.config, file.synthetic, file=file)
        elif key not in found:
            raise InputError(f"{key} does not exist. Give the path of a GGUF file on this machine.")
    return found


def _describe_model(given: str, beside: Path, models: Path, source_overrides: SourceOverrides) -> Model:
    reference = located(given, beside)
    path, synthetic = Path(reference), source_overrides.synthetic
    if card_path := find_card(reference, models):
        card = read_card(card_path)
        name, reference = card_name(card_path), card_reference(card_path)
        config, synthetic = card.config or _cached_config(card.hub_id or ""), synthetic or not card.hub_id
    elif is_adapter(path):
        base = base_of(path, given)
        stored = Path(base, "config.json")
        name, config = (
            path.name.lower(),
            read_json_object(stored) if stored.is_file() else _cached_config(base),
        )
    elif (path / "config.json").is_file():
        name, config = path.name.lower(), read_json_object(path / "config.json")
    elif built := variant_folders(path) or variant_folders(
        models / path.name if given == path.name else path
    ):
        name, reference = built[0].parent.name, str(built[0].parent.absolute())
        config = read_json_object(built[0] / "config.json") if (built[0] / "config.json").exists() else {}
    elif given.count("/") == 1 and not given.startswith((".", "/")):
        name, config = path.name.lower(), _cached_config(given)
    else:
        nearest = suggest(path.name, builtin_cards())
        return Model(given, path.name, {}, problem=f"There is no card or folder named '{given}'. {nearest}")
    config = text_part(config) or config
    key = layer_count_key(config)
    if source_overrides.layers and config.get(key or "") != source_overrides.layers:
        name, config = (
            f"{name}-{source_overrides.layers}layers",
            config | ({key: source_overrides.layers} if key else {}),
        )
    return Model(reference, name, config, synthetic)


def describe_variants(
    places: Mapping[str, str], beside: Path, overrides: dict[str, str]
) -> dict[str, Weights]:
    """Of all the recipes of a file, each given with the place that names it."""
    references = {}
    documents: dict[str, Document] = {}
    for given, place in places.items():
        references[given] = split_hybrid(located(given, beside) if Path(given).suffix else given)
        try:
            documents |= {part: read_recipe(part) for part in references[given]}
        except InputError as error:
            raise InputError(f"{place}: {error}") from None
    names = {part: recipe_name(part) for part in documents}
    for part, name in names.items():
        if any(name == names[other] and recipe_file(part) != recipe_file(other) for other in names):
            raise InputError(f"Two recipes are named '{name}', and would share a folder. Rename one.")
    shares = share_out(overrides, {names[part]: document for part, document in documents.items()})
    named = {
        part: name_recipe(names[part], document, shares[names[part]]) for part, document in documents.items()
    }
    return {
        given: Weights(parts, tuple(map(named.__getitem__, parts))) for given, parts in references.items()
    }


def recipe_file(name: str) -> Path:
    return available_recipes().get(name, Path(name)).absolute()


def _cached_config(repo: str) -> dict[str, Any]:
    home = Path(os.environ.get("HF_HOME") or Path.home() / ".cache/huggingface")
    folder = Path(os.environ.get("HF_HUB_CACHE") or home / "hub") / f"models--{repo.replace('/', '--')}"
    try:
        return json.loads(
            (folder / "snapshots" / (folder / "refs/main").read_text() / "config.json").read_text()
        )
    except (OSError, ValueError):
        return {}
