"""Which recipes `recommend` tries, in which order, and how long that will take."""

from collections.abc import Sequence

from ovbench.compression.duration import START_SECONDS, pass_seconds, passes
from ovbench.compression.recipe.loading import NamedRecipe
from ovbench.models.sizes import Sizes
from ovbench.models.source import Source
from ovbench.results.fields import Row, known
from ovbench.system.machine import this_machine

USUAL = ("int8", "w8a8", "w8a8-dynamic", "w4a8", "w8a8-sparse50", "w8a8-sparse70")
UNTOUCHED = ("fp32", "fp16", "bf16", "keep")
# A recipe loses at least so many times as much as this milder one. Half zeros have lost ten times as much.
_MILDER = {"w4a8": ("int8", 1), "w8a8-sparse50": ("w4a8", 4), "w8a8-sparse70": ("w8a8-sparse50", 1)}


def untouched_recipe(source: Source) -> str:
    """What would be deployed without ovbench."""
    if source.is_quantized():
        return "keep"
    sizes = Sizes.of(source.config)
    is_large = sizes and 16 * (sizes.block_weights + sizes.embedding_weights) > this_machine().memory_bytes
    return "fp16" if is_large else "fp32"


def in_stages(missing: Sequence[NamedRecipe]) -> list[list[NamedRecipe]]:
    """The cheap ones together, as they share their export. Then each expensive one, the mildest first."""
    expensive = [named for named in missing if passes(named.recipe) > 2]
    expensive.sort(
        key=lambda named: (named.recipe.prune.sparsity if named.recipe.prune else 0, passes(named.recipe))
    )
    return [[named for named in missing if named not in expensive], *([named] for named in expensive)]


def is_clearly_out(row: Row, budget: float) -> bool:
    low = row.perplexity_increase if row.perplexity_increase_low is None else row.perplexity_increase_low
    return low is not None and low > budget


def why_hopeless(name: str, scores: Sequence[Row], budget: float) -> str | None:
    factor = 1
    while name in _MILDER:
        name, step = _MILDER[name]
        factor *= step
        milder = [row for row in scores if row.variant == name and row.perplexity]
        if milder:
            if all(is_clearly_out(row, budget / factor) for row in milder):
                least = min(known(row.perplexity_increase) for row in milder)
                return f"the milder {name} already costs {least:+.1%}"
            return None
    return None


def score_seconds(sizes: Sizes, tokens: int) -> float:
    return (START_SECONDS + pass_seconds(sizes.active_weights + sizes.embedding_weights, tokens)) / 2
