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
    timings = plan_timings(candidates, request) if request.times else []
    if evaluation:
        add_scores(evaluation, candidates, request)
    trials = _trials(timings, request, folder)
    scores = evaluation.begin(folder) if evaluation else []
    records = _time(trials, request, folder)
    if evaluation:
        evaluation.run(folder)
    say(f"Results{' and scripts' * request.times} are in {folder.path}.")
    return records + scores


def plan_timings(candidates: Sequence[Candidate], request: Request) -> list[Planned]:
    timings = _plan(plan_cases, candidates, request)
    for planned in timings:
        planned.require_within_limit()
    return timings


def add_scores(evaluation: Evaluation, candidates: Sequence[Candidate], request: Request) -> None:
    for planned in _plan(
        plan_scores, [candidate for candidate in candidates if not candidate.is_hybrid], request
    ):
        evaluation.add(planned.case, planned.candidate, planned.engine)


def time_planned(timings: Sequence[Planned], request: Request, folder: RunFolder) -> list[Record]:
    return _time(_trials(timings, request, folder), request, folder)


def _trials(timings: Sequence[Planned], request: Request, folder: RunFolder) -> list[Trial]:
    trials, named = (
        [Trial(planned, folder, request.workspace) for planned in timings],
        request.measures.baseline,
    )
    for trial in trials:
        trial.result.baseline = named and as_known(named, (timing.case.variant for timing in timings))
    return trials


def _time(trials: Sequence[Trial], request: Request, folder: RunFolder) -> list[Record]:
    try:
        time_trials(trials, request.schedule)
    except KeyboardInterrupt:
        say(f"Cut short. What was measured is in {folder.path}.")
        raise CutShort(make_rows(read_records([folder.path] if folder.path.exists() else [])[0])) from None
    for disturbance in dict.fromkeys(found for trial in trials for found in disturbances(trial.result)):
        warn(disturbance)
    return [trial.record for trial in trials]


def _candidates(targets: Sequence[Target], request: Request, holding: ExitStack) -> Iterator[Candidate]:
    building, models = (
        request.building,
        {target.model_folder.resolve(): target for target in targets}.values(),
    )
    if builds := request.engines_for("variants"):
        found = (candidate for target in targets for candidate in target.candidates(holding))
        once = {tuple(part.folder.resolve() for part in candidate.variants): candidate for candidate in found}
        yield from sorted(once.values(), key=lambda candidate: candidate.is_hybrid)
    for target in models if request.engines_for("source") else ():
        yield target.source_candidate(building.recipe, target.names if building.recipe and not builds else ())
    for target in models:
        yield from made_candidates(target, building.gguf, building, holding)


def _plan(
    plan: Callable[..., list[Planned]], candidates: Sequence[Candidate], request: Request
) -> list[Planned]:
    timed = request.workloads if request.times else None
    return [
        planned
        for candidate in candidates
        for planned in plan(candidate, request.engines_for(candidate.weights), timed)
    ]
