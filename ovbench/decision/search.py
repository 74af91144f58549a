"""The work of `recommend`: build, score and time the candidates that can win, unless that is stored."""

import functools
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from ovbench.artifacts.artifact import Artifact
from ovbench.artifacts.graph_set import KERNELS
from ovbench.artifacts.kernels.build import kernel_library
from ovbench.bench.executor import Executor, executing
from ovbench.bench.planned import Planned
from ovbench.bench.request import Request
from ovbench.bench.running import scores_of, timings_of
from ovbench.bench.scoring.scoring import Measure, Score
from ovbench.bench.targets.drafts import with_drafts
from ovbench.bench.targets.ggufs import made_files
from ovbench.bench.targets.orders import Order
from ovbench.decision import across, steps
from ovbench.decision.candidates import SMALL_WEIGHTS, Candidates, foresee
from ovbench.decision.drafting import draft_request
from ovbench.decision.question import UNTOUCHED, Question
from ovbench.decision.recommendation import leaders, recommend
from ovbench.results.fields import Row, known
from ovbench.results.schema import Case, quantized
from ovbench.results.store import Record
from ovbench.system.console import warn
from ovbench.system.errors import Cause, InputError
from ovbench.system.plan_display import PlanDisplay
from ovbench.text.chats import calibration_hashes


@dataclass(frozen=True)
class Trials:
    records: list[Record]
    models: list[Candidates]
    were_stored: bool  # The timings, that is.
    other_calibrations: dict[str, str]  # Each variant's text, where that is not the user's chats.
    drafted: list[Record]  # The winner on real prompts, without a draft and with one.


def search_candidates(question: Question, display: PlanDisplay) -> Trials:
    request, evaluation = question.request, known(question.evaluation)
    evaluation.scorer.in_stages = question.scores_in_stages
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
        executor.joins_all = len(models) > 1 or bool(question.further_caches)
        search = _Search(question, models, executor, display)
        search.build(runs_source=search.announce())
        search.score()
        run = search.time()
        search.run_tasks()
        search.answer()
        drafted = search.try_drafts() if question.tries_drafts else []
    return Trials(
        search.records, models, run != executor.folder.run, dict(search.other_calibrations()), drafted
    )


def _size(row: Row) -> float:
    return known(row.estimated_memory_mb) if row.kernel == "stock" else float("inf")


class _Search:
    def __init__(
        self, question: Question, models: list[Candidates], executor: Executor, display: PlanDisplay
    ) -> None:
        self._question, self._models, self._executor, self._display = question, models, executor, display
        self._request, self._evaluation = question.request, known(question.evaluation)
        self._artifacts = [list(self._open(model, self._stored_names(model))) for model in models]
        self._scored: list[Record] = []
        self._timed: list[Record] = []

    @property
    def records(self) -> list[Record]:
        """Scores stand beside the timings of their run, and here they may come from several."""
        run = {"run": self._timed[0].result.run}
        return [
            *(replace(record, result=record.result.model_copy(update=run)) for record in self._scored),
            *self._timed,
        ]

    def announce(self) -> bool:
        """Only what is left to do. Returns whether the source must run."""
        question, executor = self._question, self._executor
        will_build = any(steps.builds(model.to_build) for model in self._models)
        unscored = [score for score in self._scores("quality") if not executor.has_scored(score)]
        is_timed = not will_build and executor.has_timed(self._timings())
        if is_timed and not (unscored or self._request.text.answers):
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
            del plan[steps.SCORING]
            plan.pop(steps.running_title(question), None)
        if is_timed:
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

    def score(self) -> None:
        self._display.begin(steps.SCORING)
        self._scored = self._executor.measure(scores=self._scores("quality"))

    def time(self) -> str:
        """All of them, so that a decision with another budget needs no new turns. Returns their run."""
        self._display.begin(steps.TIMING)
        self._timed = self._executor.measure(self._timings())
        return self._timed[0].result.run

    def run_tasks(self) -> None:
        """Not for those that are clearly over the budget."""
        if scores := self._scores("tasks"):
            self._display.begin("Running the tasks")
            out = {_place(row) for row in self._rows() if row.within_budget is False}
            self._scored += self._executor.measure(
                scores=[score for score in scores if _place(score.case) not in out]
            )

    def answer(self) -> None:
        """For the leaders. Where their answers put one out, the next one follows."""
        waiting = {_place(score.case): score for score in self._scores("answers")}
        while waiting:
            self._display.begin(steps.ANSWERING)
            places = map(_place, leaders(self._rows(), self._question, self.records))
            if not (due := [waiting.pop(place) for place in places if place in waiting]):
                return
            self._scored += self._executor.measure(scores=due)

    def try_drafts(self) -> list[Record]:
        question = self._question
        winner = recommend(self._rows(), question.budget, question.objective, self.records).winner
        if not winner or winner.engine != "genai":
            return []
        self._display.begin(steps.DRAFTING)
        name = across.own_name(winner)
        artifact = next(
            one
            for artifacts in self._artifacts
            for one in artifacts
            if (one.model, one.name) == (winner.model, name)
        )
        for order in question.draft_orders:
            replace(order, recipes=[named for named in order.recipes if named.name == name]).build(
                self._request.building
            )
        request = draft_request(question, winner)
        timings = timings_of([with_drafts(artifact, question.draft_orders, self._executor)], request)
        return self._executor.measure(timings, request=request)

    def other_calibrations(self) -> Iterator[tuple[str, str]]:
        building = self._request.building
        if not building.calibration_is_implied:
            return
        of_chats = calibration_hashes(known(building.calibration), building.chat)
        for artifact in (artifact for artifacts in self._artifacts for artifact in artifacts):
            text = artifact.origin.calibration if artifact.origin else None
            if text and text.sha256 not in of_chats:
                yield artifact.name, text.name

    def _rows(self) -> list[Row]:
        return across.joined(self.records, [model.order.target.model for model in self._models])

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

    def _scores(self, measure: Measure) -> list[Score]:
        return [
            score
            for model, artifacts, request in self._contestants()
            for score in scores_of(artifacts, request, self._evaluation, [measure])
            if (score.case.variant, score.case.kernel) not in model.left_out
        ]

    def _timings(self) -> list[Planned]:
        return [
            planned
            for model, artifacts, request in self._contestants()
            for planned in timings_of(artifacts, request)
            if (planned.case.variant, planned.case.kernel) not in model.left_out
        ]

    def _contestants(self) -> Iterator[tuple[Candidates, list[Artifact], Request]]:
        """The baseline keeps its one cache."""
        pairs, named = list(zip(self._models, self._artifacts, strict=True)), self._request.measures.baseline
        yield from ((model, artifacts, self._request) for model, artifacts in pairs)
        for request in map(self._question.with_cache, self._question.further_caches):
            for model, artifacts in pairs:
                widest = max(
                    artifacts, key=lambda artifact: artifact.subject().weight_bits or 0, default=None
                )
                baseline = named.lower() if named else widest and widest.name.lower()
                yield (
                    model,
                    [artifact for artifact in artifacts if artifact.name.lower() != baseline],
                    request,
                )


def _place(item: Row | Case) -> tuple[object, ...]:
    return item.model, item.variant.rpartition("/")[2], item.kernel, quantized(item.kv_dtype)
