"""The work of `recommend`: build, score and time the candidates that can win, unless that is stored."""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ovbench.artifacts.artifact import Artifact
from ovbench.artifacts.graph_set import KERNELS
from ovbench.artifacts.kernels.build import kernel_library
from ovbench.bench.executor import Executor, executing
from ovbench.bench.planned import Planned
from ovbench.bench.running import scores_of, timings_of
from ovbench.bench.scoring.scoring import Evaluation, Score
from ovbench.bench.targets.ggufs import made_files
from ovbench.bench.targets.orders import Order
from ovbench.decision import steps
from ovbench.decision.candidates import SMALL_WEIGHTS, Candidates, foresee
from ovbench.decision.question import UNTOUCHED, Question
from ovbench.results.fields import Row, known
from ovbench.results.rows import make_rows
from ovbench.results.store import Record
from ovbench.system.console import warn
from ovbench.system.errors import Cause, InputError
from ovbench.system.plan_display import PlanDisplay


@dataclass(frozen=True)
class Trials:
    records: list[Record]
    models: list[Candidates]
    were_stored: bool  # The timings, that is.


def search_candidates(question: Question, display: PlanDisplay) -> Trials:
    request, evaluation = question.request, known(question.evaluation)
    on_tasks = request.start_evaluation(with_text=False) if request.tasks.tasks else None
    evaluation.in_stages = question.scores_in_stages
    if len(question.orders) > 1:
        evaluation.hold_against_first([order.target.source() for order in question.orders])
    models = foresee(question, display)
    for model in (model for model in models if model.estimates and not model.staying):
        raise InputError(
            f"No form of {model.order.target.model} can run here. Even for the smallest, "
            f"{model.left_out[min(model.estimates, key=_size).variant, 'stock']}. --dry-run shows them all.",
            Cause.OUT_OF_MEMORY,
        )
    display.begin("Looking for stored results")
    command = ("recommend", [order.target.reference for order in question.orders], question.keywords)
    with executing(command, request, reuses_timings=True) as executor:
        executor.joins_models = len(models) > 1
        search = _Search(question, models, executor, display)
        search.build(runs_source=search.announce())
        records = search.score()
        timed = search.time()
        records += search.run_tasks(on_tasks, make_rows(records))
    # Scores stand beside the timings of their run, and here they may come from several.
    run = timed[0].result.run
    records = [Record(record.path, record.result.model_copy(update={"run": run})) for record in records]
    return Trials([*records, *timed], models, run != executor.folder.run)


def _size(row: Row) -> float:
    return known(row.estimated_memory_mb) if row.kernel == "stock" else float("inf")


class _Search:
    def __init__(
        self, question: Question, models: list[Candidates], executor: Executor, display: PlanDisplay
    ) -> None:
        self._question, self._models, self._executor, self._display = question, models, executor, display
        self._request, self._evaluation = question.request, known(question.evaluation)
        self._artifacts = [list(self._open(model, self._stored_names(model))) for model in models]

    def announce(self) -> bool:
        """Only what is left to do. Returns whether the source must run."""
        question, executor = self._question, self._executor
        will_build = any(steps.builds(model.to_build) for model in self._models)
        unscored = [score for score in self._scores(self._evaluation) if not executor.has_scored(score)]
        if not (will_build or unscored) and executor.has_timed(self._timings()):
            return False
        plan = steps.all_steps(self._models, question)
        if not self._evaluation.must_run(question.orders[0].target):
            del plan[steps.running_title(question)]
        for model, artifacts in zip(self._models, self._artifacts, strict=True):
            scored = {(artifact.name, kernel) for artifact in artifacts for kernel in KERNELS}
            scored -= {(score.case.variant, score.case.kernel) for score in unscored}
            for row in model.staying:
                if row.estimated_ttft_ms and (row.variant, row.kernel) in scored:
                    plan[steps.SCORING] -= steps.seconds_to_score(row, known(model.sizes), question)
        if not (will_build or unscored):
            plan = {steps.TIMING: plan[steps.TIMING]}
        elif not will_build and executor.has_timed(self._timings()):
            del plan[steps.TIMING]
        self._display.plan(plan)
        return steps.running_title(question) in plan

    def build(self, *, runs_source: bool) -> None:
        """Starting up takes one core, and most of a small model's time. So its steps go side by side."""
        question, models = self._question, self._models
        work: dict[str, Callable[[], None]] = {
            steps.title_of(build, question): functools.partial(self._build, build, model, artifacts)
            for model, artifacts in zip(models, self._artifacts, strict=True)
            for build in steps.builds(model.to_build)
        }
        if runs_source:
            first = question.orders[0].target
            work[steps.running_title(question)] = functools.partial(self._evaluation.run_source, first)
        are_small = all(model.sizes and model.sizes.weights < SMALL_WEIGHTS for model in models)
        with ThreadPoolExecutor(1) as beside:
            started = {title: beside.submit(work[title]) for title in list(work)[1:] if are_small}
            if any(row.kernel != "stock" for model in models for row in model.staying):
                beside.submit(kernel_library)  # If it fails, its rows say so.
            try:
                for title, step in work.items():
                    self._display.begin(title)
                    (started[title].result if title in started else step)()
            except BaseException:
                beside.shutdown(cancel_futures=True)
                raise
        for model, artifacts in zip(models, self._artifacts, strict=True):
            names = [*model.order.target.names, *self._request.building.gguf]
            artifacts.sort(key=lambda artifact: names.index(artifact.name) if artifact.name in names else 0)

    def score(self) -> list[Record]:
        self._display.begin(steps.SCORING)
        return self._executor.measure(scores=self._scores(self._evaluation))

    def time(self) -> list[Record]:
        """All of them, so that a decision with another budget needs no new turns."""
        self._display.begin(steps.TIMING)
        return self._executor.measure(self._timings())

    def run_tasks(self, on_tasks: Evaluation | None, scored: Sequence[Row]) -> list[Record]:
        """Not for those that are clearly over the budget."""
        budget = self._request.text.max_perplexity_increase or 0
        out = {
            (row.model, row.variant, row.kernel)
            for row in scored
            if (row.perplexity_increase_low or 0) > budget
        }
        due = [
            score
            for score in self._scores(on_tasks)
            if (score.case.model, score.case.variant, score.case.kernel) not in out
        ]
        self._display.begin("Running the tasks")
        return self._executor.measure(scores=due) if due else []

    def _build(self, build: Order, model: Candidates, artifacts: list[Artifact]) -> None:
        """Of the usual candidates, it leaves out those that do not suit the model."""
        building, names = (
            self._request.building,
            {*(named.name for named in build.recipes), *build.gguf_types},
        )
        errors: dict[str, str] = {}
        if self._question.is_usual and build.recipes:
            errors = build.build_what_suits(building)
        else:
            build.build(building)
        for name, error in errors.items():
            if name in UNTOUCHED:
                raise InputError(error)
            warn(f"{name} is left out. {error}")
            model.left_out[name, "stock"] = f"it could not be built ({error.partition('. ')[0].rstrip('.')})"
        artifacts += list(self._open(model, names - set(errors)))

    def _stored_names(self, model: Candidates) -> set[str]:
        order = model.to_build
        types = [name for name in self._request.building.gguf if (name, "stock") not in model.left_out]
        return {*order.target.names, *types} - {*(named.name for named in order.recipes), *order.gguf_types}

    def _open(self, model: Candidates, names: Collection[str]) -> Iterator[Artifact]:
        target, building = model.order.target, self._request.building
        folders = [folder for folder in target.folders if folder.absolute().name in names]
        for variants in replace(target, folders=folders).variants(self._executor):
            yield variants.with_our_kernel()
        yield from made_files(
            target, [name for name in building.gguf if name in names], building, self._executor
        )

    def _scores(self, evaluation: Evaluation | None) -> list[Score]:
        return [
            score
            for model, artifacts in zip(self._models, self._artifacts, strict=True)
            for score in scores_of(artifacts, self._request, evaluation)
            if (score.case.variant, score.case.kernel) not in model.left_out
        ]

    def _timings(self) -> list[Planned]:
        return [
            planned
            for model, artifacts in zip(self._models, self._artifacts, strict=True)
            for planned in timings_of(artifacts, self._request)
            if (planned.case.variant, planned.case.kernel) not in model.left_out
        ]
