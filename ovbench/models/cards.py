"""Cards: `models/<name>/model.yaml` gives a model's weights or its config, and which variants to time."""

import contextlib
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator

from ovbench.system.errors import InputError
from ovbench.system.files import builtin_folder
from ovbench.system.yaml_files import Document, Strict

CARD_FILE = "model.yaml"
_KEYWORDS = ("model_type", "hidden_act", "activation_function")


def _typed(value: Any) -> Any:
    """No schema types a config's scalars, so they are read as JSON would read them."""
    if isinstance(value, dict):
        typed = {key: _typed(item) for key, item in value.items()}
        return typed | {key: typed[key].lower() for key in _KEYWORDS if isinstance(typed.get(key), str)}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, str):
        for parse in (int, float, lambda text: {"true": True, "false": False}[text.lower()]):
            with contextlib.suppress(ValueError, KeyError):
                return parse(value)
    return value


class Card(Strict):
    description: str | None = None
    hub_id: str | None = None
    config: Annotated[dict[str, Any], AfterValidator(_typed)] | None = None  # As in config.json.
    stand_in_for: str | None = None
    float_activations: tuple[str, ...] = ()
    variants: tuple[str, ...] = ()


def read_card(path: Path) -> Card:
    card = Document.read(path).validate(Card)
    if not card.hub_id and not (card.config or {}).get("model_type"):
        raise InputError(
            f"{path} names no model. Add `hub_id`, or for synthetic weights a `config` with a `model_type`."
        )
    return card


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


def card_reference(path: Path) -> str:
    """Finds the card again from any folder, and a built-in one in any installation."""
    return (
        card_name(path)
        if path.resolve().is_relative_to(builtin_folder("models").resolve())
        else str(path.resolve())
    )


def card_name(path: Path) -> str:
    return (path.absolute().parent.name if path.name == CARD_FILE else path.stem).lower()
