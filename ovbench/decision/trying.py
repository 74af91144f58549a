"""The work of `recommend`: build, time and score the candidates."""

from dataclasses import replace
from typing import Any

from ovbench.bench.checking import check_request
from ovbench.bench.request import Request
from ovbench.bench.running import measure
from ovbench.compression.recipe.loading import load_recipes
from ovbench.compression.settings import Building
from ovbench.decision.recommendation import Recommendation, recommend
from ovbench.errors import InputError, OvbenchError
from ovbench.results.fields import Row
from ovbench.results.rows import make_rows
from ovbench.system.console import warn
from ovbench.targets.ggufs import gguf_files
from ovbench.targets.orders import Order

CANDIDATES = ("fp32", "int8", "w8a8", "w8a8-dynamic", "w4a8", "w8a8-sparse50", "w8a8-sparse70")


def try_candidates(target: str, keywords: dict[str, Any]) -> tuple[Recommendation, list[Row]]:
    if gguf_files(target):
        raise InputError(
            f"{target} is a GGUF file. Give its source with --gguf, or use `ovbench run --eval`."
        )
    own = {"workload": "generate", "seconds": 1, "eval": True, "recipe": keywords.get("recipe") or CANDIDATES}
    request = Request.of(keywords | own, times=True)
    if not keywords.get("recipe"):
        (order,), _, _ = check_request([target], request)
        request = replace(request, building=_without_unsuitable(order, request.building))
    rows = make_rows(measure([target], request))
    assert request.text.max_perplexity_increase is not None
    return recommend(rows, request.text.max_perplexity_increase), rows


def _without_unsuitable(order: Order, building: Building) -> Building:
    """Builds the recipes that the target lacks, and leaves out those that do not suit it."""
    kept = list(building.recipe)
    for named in order.recipes:
        try:
            replace(order, recipes=[named], gguf_types=()).build(building)
        except OvbenchError as error:
            if named.name == building.recipe[0]:
                raise
            warn(f"{named.name} is left out. {error}")
            kept.remove(named.name)
    idle = building.recipe_overrides.keys() - {
        key
        for named in load_recipes(building.recipe, building.recipe_overrides)
        if named.name in kept
        for key in named.overrides
    }
    used = {key: value for key, value in building.set.items() if key not in idle}
    return building.model_copy(update={"recipe": tuple(kept), "set": used})
