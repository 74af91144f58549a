"""How the settings that a variant was built with differ from a recipe's."""

from typing import Any

from ovbench.artifacts.variant import Variant
from ovbench.compression.recipe.loading import NamedRecipe, builtin_recipe
from ovbench.compression.recipe.schema import Recipe
from ovbench.models.config import context_limit

# What the name of a built-in recipe promises.
_DEFINING = ("quantize.scheme", "prune.sparsity", "prune.pattern")


def within_limit(recipe: Recipe, config: dict[str, Any], *, synthetic: bool) -> Recipe:
    """With calibration windows that the model can take."""
    limit = context_limit(config)
    if synthetic or not recipe.needs_text or limit is None or recipe.calibration.length <= limit:
        return recipe
    return recipe.model_copy(update={"calibration": recipe.calibration.model_copy(update={"length": limit})})


def changed_keys(stored: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """With their stored values."""
    old, new = (
        {f"{section}.{key}": value for section, values in settings.items() for key, value in values.items()}
        for settings in (stored, recipe.settings())
    )
    return {key: old.get(key) for key in sorted(old | new) if old.get(key) != new.get(key)}


def spelt(changes: dict[str, Any]) -> str:
    """As --set takes them."""
    shown = {key: "null" if value is None else str(value).lower() for key, value in changes.items()}
    return ", ".join(f"{key}={value}" for key, value in shown.items())


def conflicts(variant: Variant, named: NamedRecipe) -> dict[str, Any]:
    """The changes that rule the variant out. A budget or tuning that was not repeated is none of them."""
    return {
        key: value
        for key, value in _changes(variant, named.recipe).items()
        if key in (*_DEFINING, *named.overrides)
        or key.partition(".")[0] in named.overrides
        or (named.is_users_file and not key.startswith("calibration."))
    }


def changes_from_builtin(variant: Variant) -> str | None:
    recipe = builtin_recipe(variant.name.lower()) if variant.manifest else None
    return (recipe and spelt(_changes(variant, recipe))) or None


def _changes(variant: Variant, recipe: Recipe) -> dict[str, Any]:
    assert variant.manifest
    return changed_keys(
        variant.manifest.recipe, within_limit(recipe, variant.config, synthetic=variant.synthetic)
    )
