"""The work of `run` and `eval`: check everything, build what is missing, measure, save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from ovbench.bench.plan import Planned, plan_cases, plan_scores
from ovbench.bench.request import Request
from ovbench.bench.scheduler import time_trials
from ovbench.bench.settings import Workloads
from ovbench.bench.trial import Trial
from ovbench.compression.settings import Building
from ovbench.engines.base import Candidate, Engine
from ovbench.errors import CutShort, InputError, as_known, require_choice
from ovbench.evaluation.scoring import Evaluation
from ovbench.results.disturbances import disturbances
from ovbench.results.rows import make_rows
from ovbench.results.store import Record, RunFolder, read_records
from ovbench.system.console import say, warn
from ovbench.targets.orders import Order, asked_recipes, order_for
from ovbench.targets.target import Target, resolve_target


def measure(references: Sequence[str], request: Request) -> list[Record]:
    orders, evaluation = check_request(references, request)
    request.measures.results.mkdir(parents=True, exist_ok=True)
    for order in orders:
        order.build(request.building)
    with ExitStack() as holding:
        candidates = list(_candidates([order.target for order in orders], request, holding))
        return measure_candidates(candidates, request, evaluation)


def measure_candidates(
    candidates: Sequence[Candidate], request: Request, evaluation: Evaluation | None
) -> list[Record]:
    folder, engines = RunFolder(request.measures.results), request.engines
    timings = _plan(plan_cases, candidates, engines, request.workloads) if request.times else []
    for planned in timings:
        planned.require_within_limit()
    if evaluation:
        scored, timed = (
            [own for own in candidates if not own.is_hybrid],
            request.workloads if request.times else None,
        )
        for planned in _plan(plan_scores, scored, engines, timed):
            evaluation.add(planned.case, planned.candidate, planned.engine)
    trials = [Trial(planned, folder, request.workspace) for planned in timings]
    records = [trial.record for trial in trials]
    baseline = request.measures.baseline and as_known(
        request.measures.baseline, (own.name for own in candidates)
    )
    for record in records:
        record.result.baseline = baseline
    scores = evaluation.begin(folder) if evaluation else []
    try:
        time_trials(trials, request.schedule)
    except KeyboardInterrupt:
        say(f"Cut short. What was measured is in {folder.path}.")
        raise CutShort(make_rows(read_records([folder.path] if folder.path.exists() else [])[0])) from None
    for disturbance in dict.fromkeys(found for record in records for found in disturbances(record.result)):
        warn(disturbance)
    if evaluation:
        evaluation.run(folder)
    say(f"Results{' and scripts' * request.times} are in {folder.path}.")
    return records + scores


def check_request(references: Sequence[str], request: Request) -> tuple[list[Order], Evaluation | None]:
    """All that can be refused before anything is built."""
    targets = resolve_targets(references, request.building)
    builds = any(engine.runs_variants for engine in request.engines)
    orders = [
        order_for(target, asked, request.building) if builds else Order(target, [])
        for target, asked in zip(targets, asked_recipes(targets, request.building), strict=True)
    ]
    for order in orders:
        target = order.target
        if target.hybrids and not request.times:
            hybrid = next(iter(target.hybrids))
            raise InputError(f"{hybrid} is a hybrid, which only `run` can time. Score its two variants.")
        for config in order.configs() if builds and request.times else ():
            for planned in plan_cases(
                Candidate(target.model, "", config), request.engines, request.workloads
            ):
                if not planned.case.data_shape:  # That sets the context, once the graph is known.
                    planned.require_within_limit()
    if request.measures.baseline and builds:
        names = {name for target in targets for name in target.names}
        require_choice("baseline", request.measures.baseline, names)
    if not (request.scores_text or request.tasks.tasks):
        return orders, None
    for order in orders:
        if order.is_synthetic() if builds else order.target.source().synthetic:
            raise InputError(
                f"{order.target.reference} has synthetic weights, whose quality means nothing. "
                "Score a real checkpoint."
            )
    return orders, request.start_evaluation()


def resolve_targets(references: Sequence[str], building: Building) -> list[Target]:
    if not references:
        raise InputError(
            "Give a TARGET: a variant, a model folder or a source. `ovbench list` shows what is here."
        )
    return [
        resolve_target(own, building.recipe, building.out, building.source_overrides) for own in references
    ]


def _candidates(targets: Sequence[Target], request: Request, holding: ExitStack) -> Iterator[Candidate]:
    building, engines = request.building, request.engines
    if builds := any(engine.runs_variants for engine in engines):
        found = (candidate for target in targets for candidate in target.candidates(holding))
        once = {tuple(part.folder.resolve() for part in own.variants): own for own in found}
        yield from sorted(once.values(), key=lambda candidate: candidate.is_hybrid)
    if not all(engine.runs_variants for engine in engines):
        for target in {target.model: target for target in targets}.values():
            yield target.source_candidate(
                building.recipe, target.names if building.recipe and not builds else ()
            )


def _plan(
    plan: Callable[..., list[Planned]],
    candidates: Sequence[Candidate],
    engines: Sequence[Engine],
    workloads: Workloads | None,
) -> list[Planned]:
    return [
        planned
        for candidate in candidates
        for planned in plan(
            candidate, [own for own in engines if own.runs_variants == bool(candidate.variants)], workloads
        )
    ]
