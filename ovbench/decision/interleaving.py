"""The work of `compare --interleave`: two stored variants, or folders of them, timed against each other."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from ovbench.artifacts.artifact import Checkpoint, Variants
from ovbench.artifacts.locks import held
from ovbench.artifacts.variant import is_variant, variant_folders
from ovbench.bench.executor import executing
from ovbench.bench.request import Request, require_use
from ovbench.bench.running import measure_artifacts
from ovbench.decision.comparison import Change, changes_between, with_defaults
from ovbench.results.schema import Result
from ovbench.system.errors import InputError
from ovbench.system.settings import as_list

_SIDES = ("OLD", "NEW")


def interleave(
    old: Path, new: Path, keywords: dict[str, Any], slower: float | None, perplexity: float | None
) -> list[Change]:
    """With a limit on perplexity, both are scored too."""
    fixed = {"workload": "generate", "baseline": _SIDES[0], "eval": perplexity is not None} | keywords
    request, changes = Request.of(fixed, times=True), []
    require_use(keywords, request)
    if request.building.gguf or request.runs(Checkpoint):
        raise InputError("--interleave times variants, which this --engine does not run. Leave it out.")
    pairs = _pairs(old, new)
    with ExitStack() as holding:
        candidates = {
            folder: Variants.of(holding.enter_context(held(folder)))
            for pair in pairs
            for folder in pair
            if folder
        }
        if request.scores_text and any(side.synthetic for side in candidates.values()):
            raise InputError("Synthetic weights cannot be scored. Leave out --fail-perplexity.")
        for before, after in pairs:
            if after is None:
                changes.append(
                    Change(candidates[before].model, before.name, "", "", "time", "missing in NEW", True)
                )
                continue
            sides = (candidates[before], candidates[after])
            shared = [kernel for kernel in sides[0].usual_kernels if kernel in sides[1].usual_kernels]
            for kernel in as_list(keywords.get("kernel")) or shared:
                alone = Request.of(fixed | {"kernel": kernel}, times=True)
                changes += _compare(sides, alone, with_defaults(slower, perplexity))
    return changes


def _pairs(old: Path, new: Path) -> list[tuple[Path, Path | None]]:
    if is_variant(old) and is_variant(new):
        return [(old, new)]
    before, after = ({folder.name: folder for folder in variant_folders(path)} for path in (old, new))
    if not before.keys() & after.keys():
        raise InputError(
            f"{old} and {new} are neither two variants, nor model folders with a variant of one name. "
            "For results, leave out --interleave."
        )
    return [(folder, after.get(name)) for name, folder in before.items()]


def _compare(
    sides: tuple[Variants, Variants], request: Request, limits: tuple[float, float]
) -> Iterator[Change]:
    """The results hold the pair as a model with the variants OLD and NEW."""
    model, variant = sides[1].model, sides[1].name
    named = [
        replace(candidate, model=f"{model}-{variant}", name=side)
        for candidate, side in zip(sides, _SIDES, strict=True)
    ]
    results: dict[str, list[Result]] = defaultdict(list)
    evaluation = request.start_evaluation() if request.scores_text else None
    with executing(
        [[part.folder for side in sides for part in side.parts], request.measures], request
    ) as executor:
        for record in measure_artifacts(named, request, evaluation, executor):
            results[record.result.case.variant].append(record.result)
    for pair in zip(*(results[side] for side in _SIDES), strict=True):
        case, problem = pair[1].case, _problem(*pair)
        unchecked = Change(
            "", "", case.kernel, "", case.workload or "perplexity", f"not checked: {problem}", True
        )
        for change in [unchecked] if problem else changes_between(pair[0], pair[1], *limits):
            yield replace(change, model=model, variant=variant)


def _problem(old: Result, new: Result) -> str | None:
    for result in (old, new):
        if result.status != "ok":
            return f"{result.status} in {result.case.variant}: {result.reason}"
    if old.quality and new.quality and old.quality.protocol != new.quality.protocol:
        return "their windows differ"
    ours, theirs = old.case.without_variant().flat(), new.case.without_variant().flat()
    differing = [key for key, value in ours.items() if theirs.get(key) != value]
    return f"they ran with different {', '.join(differing)}" if differing else None
