"""How long a build takes on this machine's CPUs. tools/check_estimates.py holds that against real ones."""

from collections.abc import Collection, Sequence

from ovbench.compression.recipe.schema import Recipe
from ovbench.compression.schemes.base import PROBE_WINDOWS
from ovbench.compression.to_gguf.types import FLOAT_TYPES, IMATRIX_LENGTH, IMATRIX_WINDOWS
from ovbench.models.sizes import Sizes
from ovbench.system.machine import this_machine
from ovbench.system.pace import seconds_for

# Steps are those of `pace`: work on one CPU. Work that the CPUs share is counted in products.
START_STEPS = 6e7
_EXPORT_STEPS, _EXPORT_STEPS_A_LAYER = 3e7, 2e6
_STEPS_A_READ_WEIGHT, _STEPS_A_ROUNDED_WEIGHT, _STEPS_A_WRITTEN_BYTE = 0.015, 0.04, 0.02
_PASS_PRODUCTS = 1.15  # For a weight and a token, with attention and the norms.
_FITTING_PRODUCTS, _FITTING_STEPS_A_WIDTH = 4500, 7000
_SENSITIVITY_TOKENS = 3 * 512
_PRUNING_PRODUCTS = 50_000
_SHARE_WITH_BF16 = 0.7  # Of a pruned build's time, as `rough_product` is faster there.
_NNCF_STEPS_A_LAYER, _NNCF_PRODUCTS = 5e6, 4000
_PROBED_WINDOWS = 4 * PROBE_WINDOWS  # A block has four inputs.
_SEARCHING_PRODUCTS, _ROUNDING_PRODUCTS = 6000, 400  # Of llama.cpp, for a weight.


def build_seconds(together: Sequence[Recipe], sizes: Sizes) -> float:
    steps = START_STEPS + _EXPORT_STEPS + _EXPORT_STEPS_A_LAYER * sizes.layers
    shared = seconds_for(steps=steps + _STEPS_A_READ_WEIGHT * sizes.weights) if together else 0
    return shared + sum(_own_seconds(recipe, sizes) for recipe in together)


def gguf_seconds(types: Collection[str], sizes: Sizes, *, with_imatrix: bool) -> float:
    quantized = [name for name in types if name not in FLOAT_TYPES]
    files = len(types) - len(quantized) + bool(quantized)
    writing = files * sizes.weights * (_STEPS_A_READ_WEIGHT + 2 * _STEPS_A_WRITTEN_BYTE)
    is_plain = (name == "Q8_0" or (name[-1].isdigit() and not with_imatrix) for name in quantized)
    rounding = sum(_ROUNDING_PRODUCTS if plain else _SEARCHING_PRODUCTS for plain in is_plain)
    matrix = pass_seconds(sizes, IMATRIX_WINDOWS * IMATRIX_LENGTH) if with_imatrix else 0
    return matrix + seconds_for(products=rounding * sizes.weights, steps=START_STEPS + writing)


def pass_seconds(sizes: Sizes, tokens: float) -> float:
    """Of the source, a block at a time. That runs every expert, not only the chosen ones."""
    products = _PASS_PRODUCTS * sizes.block_weights * tokens
    return seconds_for(products=products, steps=_STEPS_A_READ_WEIGHT * sizes.block_weights)


def _own_seconds(recipe: Recipe, sizes: Sizes) -> float:
    scheme, calibration = recipe.scheme, recipe.calibration
    steps, products = _STEPS_A_WRITTEN_BYTE * sizes.variant_bytes(scheme.widths()), 0.0
    steps += _STEPS_A_ROUNDED_WEIGHT * sizes.weights * bool(scheme.integer_bits)
    tokens = _passes(recipe) * calibration.samples * calibration.length
    if scheme.fits_blocks:
        tokens += _SENSITIVITY_TOKENS
        products += _FITTING_PRODUCTS * sizes.weights
        steps += _FITTING_STEPS_A_WIDTH * sizes.width * sizes.layers
    if scheme.measures_activations:
        tokens += _PROBED_WINDOWS * calibration.length
        products += _NNCF_PRODUCTS * sizes.weights
        steps += _NNCF_STEPS_A_LAYER * sizes.layers
    if recipe.prune:
        products += _PRUNING_PRODUCTS * sizes.block_weights
    seconds = seconds_for(products=products, steps=steps) + (tokens and pass_seconds(sizes, tokens))
    if recipe.prune and "avx512_bf16" in this_machine().isa:
        seconds *= _SHARE_WITH_BF16
    return seconds + (60 * recipe.distill.minutes if recipe.distill else 0)


def _passes(recipe: Recipe) -> float:
    """Its work, in forward passes of its calibration text."""
    if not recipe.needs_text:
        return 0
    scheme, tuning = recipe.scheme, recipe.settings().get("quantize", {}).get("tuning_epochs", 0)
    epochs = tuning + (recipe.recover.epochs if recipe.recover else 0)
    rounding = 1 + scheme.fits_blocks * bool(epochs) + 4 * bool(scheme.observed_tokens)
    return rounding + 1.5 * bool(recipe.prune) + bool(epochs) + 3.5 * epochs
