"""What `ovbench list` shows. A file that cannot be read is listed with its problem."""

from collections.abc import Callable, Mapping
from pathlib import Path

from ovbench.artifacts.llama.gguf_file import gguf_folders, read_record
from ovbench.artifacts.manifest import SourceRecord
from ovbench.artifacts.variant import Variant, variant_folders
from ovbench.compression.recipe.loading import available_recipes, load_recipes
from ovbench.models.cards import CARD_FILE, builtin_cards, read_card
from ovbench.system.console import format_bytes
from ovbench.system.errors import InputError
from ovbench.system.files import builtin_folder
from ovbench.system.terminal import Column, terminal_table
from ovbench.system.yaml_files import Document


def inventory(models: Path) -> str:
    cards = builtin_cards() | {path.parent.name: path for path in sorted(models.glob(f"*/{CARD_FILE}"))}
    sweeps = {path.stem: path for path in sorted(builtin_folder("sweeps").glob("*.yaml"))}
    variants = {
        str(folder): folder
        for model in sorted(models.glob("*/"))
        for folder in (*variant_folders(model), *gguf_folders(model))
    }
    return "\n\n".join(
        [
            _listing(
                "recipe", available_recipes(), lambda path: load_recipes([str(path)])[0].recipe.description
            ),
            _listing("card", cards, lambda path: read_card(path).description),
            _listing("sweep", sweeps, lambda path: Document.read(path).values.get("description")),
            _listing("variant", variants, _describe_variant)
            if variants
            else f"No variants in {models} yet. `ovbench compress` builds them.",
        ]
    )


def _listing(title: str, paths: Mapping[str, Path], describe: Callable[[Path], str | None]) -> str:
    descriptions = []
    for path in paths.values():
        try:
            descriptions.append(describe(path) or "")
        except InputError as error:
            descriptions.append(str(error))
    return terminal_table(
        [Column(title, list(paths), numeric=False), Column("description", descriptions, numeric=False)]
    )


def _describe_variant(folder: Path) -> str:
    if record := read_record(folder):
        return f"{format_bytes(record.contents.weight_bytes or 0)}, GGUF {_origin(record.source)}"
    variant = Variant.open(folder)
    size = format_bytes(variant.ir.bin.stat().st_size)
    if not variant.manifest:
        return f"{size}, exported elsewhere"
    return f"{size}, {variant.audit.sparsity:.0%} zeros, {_origin(variant.manifest.source)}"


def _origin(made: SourceRecord) -> str:
    return f"{'synthetic weights for' if made.synthetic else 'from'} {made.reference}"
