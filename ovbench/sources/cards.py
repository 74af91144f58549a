"""Cards: `models/<name>/model.yaml` says where a model comes from and which variants to time."""

from pathlib import Path

from ovbench.files import builtin_folder
from ovbench.sources.yaml_files import Document, Strict

CARD_FILE = "model.yaml"
DEFAULT_VARIANTS = ("fp32", "w8a8")


class Card(Strict):
    description: str | None = None
    hub_id: str
    variants: tuple[str, ...] = DEFAULT_VARIANTS


def read_card(path: Path) -> Card:
    return Document.read(path).validate(Card)


def builtin_cards() -> dict[str, Path]:
    return {path.parent.name: path for path in sorted(builtin_folder("models").glob(f"*/{CARD_FILE}"))}


def find_card(reference: str, models: Path) -> Path | None:
    """The card that a path or a bare name means. A user's card wins over a built-in one."""
    path = Path(reference)
    if path.is_file():
        return path if path.suffix in (".yaml", ".yml") else None
    if (path / CARD_FILE).is_file():
        return path / CARD_FILE
    if (path / "config.json").exists():
        return None
    if len(path.parts) == 1 and (models / path / CARD_FILE).is_file():
        return models / path / CARD_FILE
    # `models/<name>` means the built-in card also in a folder that has no `models` yet.
    if len(path.parts) == 1 or path.parent.name in ("models", models.name):
        return builtin_cards().get(path.name.lower())
    return None


def card_name(path: Path) -> str:
    return (path.absolute().parent.name if path.name == CARD_FILE else path.stem).lower()
