"""How long a build takes on the CPU, to within a factor of two or so."""

from collections.abc import Sequence

from ovbench.compression.recipe.schema import Recipe
from ovbench.compression.schemes.base import PROBE_WINDOWS
from ovbench.models.sizes import Sizes
from ovbench.system.machine import usable_cpus

START_SECONDS = 8
_PRODUCTS_A_CORE_SECOND = 2.3e10
_WRITTEN_WEIGHTS_A_SECOND = 5e7
_NNCF_SECONDS_A_BLOCK = 0.7
_PROBED_WINDOWS = 4 * PROBE_WINDOWS  # A block has four inputs.


def build_seconds(together: Sequence[Recipe], sizes: Sizes) -> float:
    return START_SECONDS * bool(together) + sum(_own_seconds(recipe, sizes) for recipe in together)


def _own_seconds(recipe: Recipe, sizes: Sizes) -> float:
    tokens = recipe.calibration.samples * recipe.calibration.length
    writing = (sizes.block_weights + sizes.embedding_weights) / _WRITTEN_WEIGHTS_A_SECOND
    distilling = 60 * recipe.distill.minutes if recipe.distill else 0
    # Calibration runs every expert, not only the chosen ones.
    calibrating = passes(recipe) * pass_seconds(sizes.block_weights, tokens)
    return writing + calibrating + _choosing_int8_inputs_seconds(recipe, sizes) + distilling


def _choosing_int8_inputs_seconds(recipe: Recipe, sizes: Sizes) -> float:
    """It does not shrink with the text, so it takes most of a quick build."""
    if not recipe.scheme.measures_activations:
        return 0
    probing = pass_seconds(sizes.block_weights, _PROBED_WINDOWS * recipe.calibration.length)
    return probing + _NNCF_SECONDS_A_BLOCK * sizes.layers


def pass_seconds(weights: int, tokens: int) -> float:
    return weights * tokens / _PRODUCTS_A_CORE_SECOND / usable_cpus()


def passes(recipe: Recipe) -> float:
    """Its work, in forward passes of its calibration text."""
    if not recipe.needs_text:
        return 0
    rounding = 7 if recipe.scheme.fits_blocks else 5 if recipe.scheme.observed_tokens else 1.5
    return rounding + 4 * bool(recipe.prune) + 4 * (recipe.recover.epochs if recipe.recover else 0)
