"""The work of `run` and `eval`: build what is missing, measure, save."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

from ovbench.bench.checking import check_request
from ovbench.bench.plan import Planned, plan_cases, plan_scores
from ovbench.bench.request import Request
from ovbench.bench.scheduler import time_trials
from ovbench.bench.trial import Trial
from ovbench.engines.base import Candidate
from ovbench.errors import CutShort, as_known
from ovbench.evaluation.scoring import Evaluation
from ovbench.results.disturbances import disturbances
from ovbench.results.rows import make_rows
from ovbench.results.store import Record, RunFolder, read_records
from ovbench.system.console import say, warn
from ovbench.targets.ggufs import made_candidates
from ovbench.targets.target import Target


def measure(references: Sequence[str], request: Request) -> list[Record]:
    orders, files, evaluation = check_request(references, request)
    request.measures.results.mkdir(parents=True, exist_ok=True)
    for order in orders:
        order.build(request.building)
    with ExitStack() as holding:
        candidates = list(_candidates([order.target for order in orders], request, holding))
        return measure_candidates([*candidates, *files], request, evaluation)


def measure_candidates(
    candidates: Sequence[Candidate], request: Request, evaluation: Evaluation | None
) -> list[Record]:
    folder = RunFolder(request.measures.results)
    timings = _plan(plan_cases, candidates, request) if request.times else []
    for planned in timings:
        planned.require_within_limit()
    if evaluation:
        for planned in _plan(plan_scores, [own for own in candidates if not own.is_hybrid], request):
            evaluation.add(planned.case, planned.candidate, planned.engine)
    trials = [Trial(planned, folder, request.workspace) for planned in timings]
    records = [trial.record for trial in trials]
    baseline = request.measures.baseline and as_known(
        request.measures.baseline, (own.case.variant for own in timings)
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


def _candidates(targets: Sequence[Target], request: Request, holding: ExitStack) -> Iterator[Candidate]:
    building, models = request.building, {target.model: target for target in targets}.values()
    if builds := request.engines_for("variants"):
        found = (candidate for target in targets for candidate in target.candidates(holding))
        once = {tuple(part.folder.resolve() for part in own.variants): own for own in found}
        yield from sorted(once.values(), key=lambda candidate: candidate.is_hybrid)
    for target in models if request.engines_for("source") else ():
        yield target.source_candidate(building.recipe, target.names if building.recipe and not builds else ())
    for target in models:
        yield from made_candidates(target, building.gguf, holding)


def _plan(
    plan: Callable[..., list[Planned]], candidates: Sequence[Candidate], request: Request
) -> list[Planned]:
    timed = request.workloads if request.times else None
    return [planned for own in candidates for planned in plan(own, request.engines_for(own.weights), timed)]
