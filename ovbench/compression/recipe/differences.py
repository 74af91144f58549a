"""How the settings that a variant was built with differ from a recipe's."""

from typing import Any

from ovbench.artifacts.variant import Variant
from ovbench.compression.recipe.loading import NamedRecipe, builtin_recipe
from ovbench.compression.recipe.schema import Calibration, Recipe
from ovbench.models.config import context_limit
from ovbench.models.sizes import Sizes

# What the name of a built-in recipe promises.
_DEFINING = ("quantize.scheme", "prune.sparsity", "prune.pattern")
_WEIGHTS_FOR_ALL_SAMPLES = 2e8  # A larger model gets as much work, and so fewer windows.


def for_model(recipe: Recipe, config: dict[str, Any], *, synthetic: bool = False) -> Recipe:
    """With calibration windows that the model can take, and as many as its size allows."""
    calibration, sizes = recipe.calibration, Sizes.of(config)
    samples, length = calibration.samples, calibration.length
    if recipe.needs_text and not synthetic:
        length = min(length, context_limit(config) or length)
        if calibration.fewest_samples and sizes:
            affordable = int(samples * _WEIGHTS_FOR_ALL_SAMPLES / sizes.block_weights)
            samples = min(samples, max(calibration.fewest_samples, affordable))
    fitting = Calibration(samples=samples, length=length, seed=calibration.seed)
    return recipe.model_copy(update={"calibration": fitting})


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
        variant.manifest.recipe, for_model(recipe, variant.config, synthetic=variant.synthetic)
    )
