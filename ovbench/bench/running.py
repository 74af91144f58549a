"""The work of `run` and `eval`: check everything, build what is missing, measure, save."""

from collections.abc import Iterator, Sequence

from ovbench.bench.plan import Planned, plan_cases
from ovbench.bench.request import Request
from ovbench.bench.scheduler import run_rounds
from ovbench.bench.settings import Workloads
from ovbench.bench.trial import Trial
from ovbench.compression.settings import Building
from ovbench.compression.variants import BuildOptions
from ovbench.engines.base import Candidate, Engine
from ovbench.errors import InputError, require_choice
from ovbench.evaluation.scoring import Evaluation
from ovbench.results.disturbances import disturbances
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.variant import Variant
from ovbench.system.console import say, warn
from ovbench.targets import Target, resolve_target


def measure(references: Sequence[str], request: Request) -> list[Record]:
    targets, evaluation = check_request(references, request)
    request.measures.results.mkdir(parents=True, exist_ok=True)
    folder, engines = RunFolder(request.measures.results), request.engines
    candidates = list(_candidates(targets, request.building, engines))
    timings = _plan(candidates, engines, request.workloads) if request.times else []
    for planned in timings:
        planned.require_within_limit()
    if evaluation:
        for planned in _plan([own for own in candidates if not own.is_hybrid], engines, None):
            evaluation.add(planned.case, planned.candidate, planned.engine)
    trials = [Trial(planned, folder, request.workspace) for planned in timings]
    records = [trial.record for trial in trials]
    for record in records:
        record.result.baseline = request.measures.baseline
    if trials:
        run_rounds(trials, request.schedule)
    for disturbance in dict.fromkeys(found for record in records for found in disturbances(record.result)):
        warn(disturbance)
    records += evaluation.run(folder) if evaluation else []
    say(f"Results{' and scripts' * request.times} are in {folder.path}.")
    return records


def check_request(references: Sequence[str], request: Request) -> tuple[list[Target], Evaluation | None]:
    """All that can be refused before anything is built."""
    targets = resolve_targets(references, request.building)
    builds = any(engine.runs_variants for engine in request.engines)
    for target in targets:
        if target.hybrids and not request.times:
            hybrid = next(iter(target.hybrids))
            raise InputError(f"{hybrid} is a hybrid, which only `run` can time. Score its two variants.")
        for config in target.configs() if builds and request.times else ():
            for planned in plan_cases(
                Candidate(target.model, "", config), request.engines, request.workloads
            ):
                if not planned.case.data_shape:  # That sets the context, once the graph is known.
                    planned.require_within_limit()
    if request.measures.baseline and builds:
        names = {name for target in targets for name in target.names}
        require_choice("baseline", request.measures.baseline, names)
    if not (request.scores_text or request.tasks.tasks):
        return targets, None
    if synthetic := next((target.reference for target in targets if target.is_synthetic()), None):
        raise InputError(
            f"{synthetic} has synthetic weights, whose quality means nothing. Score a real checkpoint."
        )
    return targets, request.start_evaluation()


def resolve_targets(references: Sequence[str], building: Building) -> list[Target]:
    if not references:
        raise InputError(
            "Give a TARGET: a variant, a model folder or a source. `ovbench list` shows what is here."
        )
    return [
        resolve_target(own, building.recipe, building.out, building.source_overrides) for own in references
    ]


def build_missing(targets: Sequence[Target], building: Building) -> None:
    options = BuildOptions(building.calibration, trust_remote_code=building.trust_remote_code)
    for target in targets:
        target.build_missing(building.recipe_overrides, options)


def _candidates(
    targets: Sequence[Target], building: Building, engines: Sequence[Engine]
) -> Iterator[Candidate]:
    if builds := any(engine.runs_variants for engine in engines):
        build_missing(targets, building)
        for folder in {folder.resolve(): folder for target in targets for folder in target.folders}.values():
            yield Candidate.of(Variant.open(folder))
        yield from (hybrid for target in targets for hybrid in target.hybrid_candidates())
    if not all(engine.runs_variants for engine in engines):
        for target in {target.model: target for target in targets}.values():
            yield target.source_candidate(
                building.recipe, target.names if building.recipe and not builds else ()
            )


def _plan(
    candidates: Sequence[Candidate], engines: Sequence[Engine], workloads: Workloads | None
) -> list[Planned]:
    return [
        planned
        for candidate in candidates
        for planned in plan_cases(
            candidate, [own for own in engines if own.runs_variants == bool(candidate.variants)], workloads
        )
    ]
