"""The work of `run` and `eval`: build what is missing, measure, save."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from ovbench.artifacts.artifact import Artifact, Checkpoint, Variants
from ovbench.bench.checking import check_request
from ovbench.bench.executor import Executor, executing
from ovbench.bench.plan import plan_scores, plan_timings
from ovbench.bench.planned import Planned
from ovbench.bench.request import Request, require_use
from ovbench.bench.scoring.scoring import Evaluation, Measure, Score
from ovbench.bench.targets.brought import brought_targets
from ovbench.bench.targets.drafts import draft_orders, with_drafts
from ovbench.bench.targets.ggufs import made_files
from ovbench.bench.targets.target import Target
from ovbench.results.store import Record


def measure(references: Sequence[str], keywords: Mapping[str, Any], *, times: bool) -> list[Record]:
    brought = brought_targets(references if times else (), keywords)
    given = {name: value for name, value in keywords.items() if value not in (None, [], ())}
    request = Request.of({**keywords, **brought.defaults, **given}, times=times, brought=brought.engines)
    require_use(keywords, request)
    orders, files, evaluation = check_request(references, request, brought=brought.artifacts)
    drafts = draft_orders(request.draft_models, orders, request.building)
    with executing((references, keywords, times), request) as executor:
        for order in (*orders, *drafts):
            order.build(request.building)
        made = _artifacts([order.target for order in orders], request, executor)
        artifacts = [*(with_drafts(artifact, drafts, executor) for artifact in made), *files]
        return measure_artifacts([*artifacts, *brought.artifacts.values()], request, evaluation, executor)


def measure_artifacts(
    artifacts: Sequence[Artifact], request: Request, evaluation: Evaluation | None, executor: Executor
) -> list[Record]:
    return executor.measure(timings_of(artifacts, request), scores_of(artifacts, request, evaluation))


def timings_of(artifacts: Sequence[Artifact], request: Request) -> list[Planned]:
    timings = [planned for artifact in artifacts for planned in plan_timings(artifact, request)]
    for planned in timings:
        planned.require_within_limit()
    return timings


def scores_of(
    artifacts: Sequence[Artifact],
    request: Request,
    evaluation: Evaluation | None,
    measures: Collection[Measure] | None = None,
) -> list[Score]:
    cases = (
        planned
        for artifact in artifacts
        if not artifact.is_hybrid
        for planned in plan_scores(artifact, request)
    )
    return (
        [score for planned in cases for score in evaluation.scores_of(planned, measures)]
        if evaluation
        else []
    )


def _artifacts(targets: Sequence[Target], request: Request, holding: ExitStack) -> Iterator[Artifact]:
    building, builds = request.building, request.runs(Variants)
    models = {target.model_folder.resolve(): target for target in targets}.values()
    found = (variants for target in targets if builds for variants in target.variants(holding))
    once = {tuple(part.folder.resolve() for part in variants.parts): variants for variants in found}
    yield from sorted(once.values(), key=lambda variants: variants.is_hybrid)
    for target in models if request.runs(Checkpoint) else ():
        yield target.checkpoint(building.recipe, target.names if building.recipe and not builds else ())
    for target in models:
        yield from made_files(target, building.gguf, building, holding)
