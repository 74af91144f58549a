"""The work of `recommend`: build, time and score the candidates."""

from dataclasses import replace
from typing import Any

from ovbench.bench.request import Request
from ovbench.bench.running import build_missing, check_request, measure, resolve_targets
from ovbench.compression.settings import Building
from ovbench.decision.recommendation import Recommendation, recommend
from ovbench.errors import OvbenchError
from ovbench.results.fields import Row
from ovbench.results.rows import make_rows
from ovbench.system.console import warn

CANDIDATES = ("fp32", "int8", "w8a8", "w8a8-dynamic", "int4", "w8a8-sparse50", "w8a8-sparse70")


def try_candidates(target: str, keywords: dict[str, Any]) -> tuple[Recommendation, list[Row]]:
    own = {"workload": "generate", "seconds": 1, "eval": True, "recipe": keywords.get("recipe") or CANDIDATES}
    request = Request.of(keywords | own, times=True)
    if not keywords.get("recipe"):
        check_request([target], request)
        request = replace(request, building=_with_buildable_recipes(target, request.building))
    rows = make_rows(measure([target], request))
    assert request.text.max_perplexity_increase is not None
    return recommend(rows, request.text.max_perplexity_increase), rows


def _with_buildable_recipes(target: str, building: Building) -> Building:
    """Builds the recipes that the target lacks, and leaves out those that do not suit it."""
    built = []
    for recipe in building.recipe:
        alone = building.model_copy(update={"recipe": (recipe,)})
        try:
            build_missing(resolve_targets([target], alone), alone)
            built.append(recipe)
        except OvbenchError as error:
            if not built:
                raise
            warn(f"{recipe} is left out. {error}")
    return building.model_copy(update={"recipe": tuple(built)})
