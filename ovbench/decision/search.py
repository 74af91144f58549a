"""The work of `recommend`: build and score the candidates, cheap ones first, and time those that stay in."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from ovbench.bench.checking import check_request
from ovbench.bench.request import Request, require_use
from ovbench.bench.running import add_scores, plan_timings, time_planned
from ovbench.compression.duration import build_seconds
from ovbench.compression.recipe.loading import NamedRecipe
from ovbench.decision import candidates
from ovbench.decision.objectives import OBJECTIVES
from ovbench.engines.base import Candidate
from ovbench.errors import InputError, OvbenchError
from ovbench.evaluation.scoring import Evaluation
from ovbench.evaluation.settings import TaskScoring
from ovbench.models.sizes import Sizes
from ovbench.results.rows import make_rows
from ovbench.results.schema import AUTO_USERS
from ovbench.results.store import Record, RunFolder
from ovbench.runtime.graph_set import suits
from ovbench.runtime.manifest import read_manifest
from ovbench.settings import as_list, flag_name
from ovbench.system.console import format_seconds, say, warn
from ovbench.system.scratch import scratch_folder
from ovbench.targets.ggufs import gguf_files, made_candidates
from ovbench.targets.orders import Order
from ovbench.targets.target import resolve_target

_SINGLE = (
    "context",
    "new_tokens",
    "batch",
    "threads",
    "sockets",
    "streams",
    "kv_dtype",
    "engine",
    "workload",
)
_TIMING_SECONDS = {"generate": 20, "serve": 120}  # Of a small model's case.


@dataclass(frozen=True)
class Trials:
    request: Request
    records: list[Record]
    untried: dict[str, str]  # The reasons, by recipe.


def search_candidates(target: str, objective: str, keywords: dict[str, Any]) -> Trials:
    request = _request(target, objective, keywords)
    # Only the variants that stay in get the tasks, but a wrong task is refused now.
    (order,), _, on_text = check_request([target], replace(request, tasks=TaskScoring()))
    on_tasks = request.start_evaluation(with_text=False) if request.tasks.tasks else None
    assert on_text
    _require_one_model(order)
    with ExitStack() as holding:
        search = _Search(order, request, holding, is_usual=not keywords.get("recipe"))
        search.score(on_text)
        search.time(on_tasks)
    return Trials(request, search.records, search.untried)


def _request(target: str, objective: str, keywords: dict[str, Any]) -> Request:
    if gguf_files(target):
        raise InputError(
            f"{target} is a GGUF file. Give its source with --gguf, or use `ovbench run --eval`."
        )
    for name in (name for name in _SINGLE if len(as_list(keywords.get(name))) > 1):
        raise InputError(f"A decision is for one {flag_name(name)}. Give one, or use `ovbench run`.")
    workload = OBJECTIVES[objective].workload
    if keywords.get("rate") or str(*as_list(keywords.get("users") or AUTO_USERS)[-1:]).lower() != AUTO_USERS:
        raise InputError(
            "`recommend --objective capacity` finds the users itself. For a fixed load, use `ovbench run`."
        )
    if as_list(keywords.get("workload") or workload) != [workload]:
        raise InputError(f"--objective {objective} times the workload {workload}. Leave out --workload.")
    fixed = {"seconds": 1, **keywords, "workload": workload, "eval": True} | (
        {"users": AUTO_USERS} if workload == "serve" else {}
    )
    request = Request.of(fixed, times=True)
    require_use(fixed, request)
    if not request.engines_for("variants"):
        raise InputError(
            "`recommend` chooses among OpenVINO's variants. Leave out --engine, or add llama.cpp with --gguf."
        )
    building, baseline = request.building, request.measures.baseline
    recipes = building.recipe or candidates.USUAL
    if not set(recipes) & set(candidates.UNTOUCHED) and not (
        baseline and baseline.lower() not in candidates.UNTOUCHED
    ):
        source = resolve_target(target, recipes, building.out, building.source_overrides).source()
        recipes = (baseline or candidates.untouched_recipe(source), *recipes)
    return Request.of(fixed | {"recipe": recipes}, times=True)


def _require_one_model(order: Order) -> None:
    rebuilt = {named.name for named in order.recipes}
    kept = (folder for folder in order.target.folders if folder.name not in rebuilt)
    sources = {manifest.source.sha256: folder for folder in kept if (manifest := read_manifest(folder))}
    if len(sources) > 1:
        raise InputError(
            "{} and {} were built from different weights. Give the checkpoint, with --force.".format(
                *sources.values()
            )
        )


class _Search:
    def __init__(self, order: Order, request: Request, holding: ExitStack, *, is_usual: bool) -> None:
        self._order, self._request, self._holding, self._is_usual = order, request, holding, is_usual
        self._budget = request.text.max_perplexity_increase or 0
        self._folder, self._built = RunFolder(request.measures.results), list[Candidate]()
        self._stages = candidates.in_stages(order.recipes)
        self.records: list[Record] = []
        self.untried: dict[str, str] = {}

    def score(self, evaluation: Evaluation) -> None:
        request, target = self._request, self._order.target
        self._announce()
        request.measures.results.mkdir(parents=True, exist_ok=True)
        missing = {named.name for named in self._order.recipes}
        with scratch_folder(request.measures.results) as references:
            for index, stage in enumerate(self._stages):
                names = self._build(stage) | (set() if index else set(target.names) - missing)
                folders = [folder for folder in target.folders if folder.absolute().name in names]
                new = list(
                    map(
                        _with_our_kernel,
                        replace(target, folders=folders, hybrids={}).candidates(self._holding),
                    )
                )
                if not index:
                    replace(self._order, recipes=[]).build(request.building)
                    new += made_candidates(target, request.building.gguf, request.building, self._holding)
                self._built += new
                self._score(evaluation, new)
                evaluation.run(self._folder, references)

    def time(self, on_tasks: Evaluation | None) -> None:
        request, scores = self._request, make_rows(self.records)
        out = {
            (row["variant"], row["kernel"]) for row in scores if candidates.is_clearly_out(row, self._budget)
        }
        baseline = (request.measures.baseline or request.building.recipe[0]).lower()
        planned = [
            case
            for case in plan_timings(self._built, request)
            if (case.case.variant, case.case.kernel) not in out
            or (case.case.variant.lower(), case.case.kernel) == (baseline, "stock")
        ]
        self.records += time_planned(planned, request, self._folder)
        if on_tasks:
            self._score(
                on_tasks,
                [
                    candidate
                    for candidate in self._built
                    if any(one.candidate is candidate for one in planned)
                ],
            )
            on_tasks.run(self._folder)
        say(f"Results and scripts are in {self._folder.path}.")

    def _score(self, evaluation: Evaluation, new: Sequence[Candidate]) -> None:
        add_scores(evaluation, new, self._request)
        self.records += evaluation.begin(self._folder)

    def _build(self, stage: Sequence[NamedRecipe]) -> set[str]:
        """Of the usual candidates, it leaves out those that are hopeless or do not suit the model."""
        scores = make_rows(self.records)
        for named in stage if self._is_usual else ():
            if reason := candidates.why_hopeless(named.name, scores, self._budget):
                self.untried[named.name] = reason
                say(f"{named.name} is not built, as {reason}.")
        wanted = [named for named in stage if named.name not in self.untried]
        try:
            replace(self._order, recipes=wanted, gguf_types={}).build(self._request.building)
        except OvbenchError as error:
            if not self._is_usual or [named.name for named in wanted] == [self._request.building.recipe[0]]:
                raise
            if len(wanted) > 1:
                return {name for named in wanted for name in self._build([named])}
            warn(f"{wanted[0].name} is left out. {error}")
            self.untried[wanted[0].name] = (
                f"it could not be built ({str(error).partition('. ')[0].rstrip('.')})"
            )
            return set()
        return {named.name for named in wanted}

    def _announce(self) -> None:
        request, sizes = self._request, Sizes.of(next(iter(self._order.configs()), {}))
        if not sizes:
            return
        tokens = (request.text.window or 512) * (request.text.windows or 16)
        cases = 1.7 * len(self._order.target.names) + len(request.building.gguf)  # Most run on two kernels.
        each = _TIMING_SECONDS[request.workloads.workload[0]] * max(1, sizes.active_weights / 5e8)
        measuring = (cases + 2) * candidates.score_seconds(sizes, tokens) + min(
            cases * each, 1.3 * request.schedule.time_budget
        )
        cheap, *expensive = (
            build_seconds([named.recipe for named in stage], sizes) for stage in self._stages
        )
        names = ", ".join(named.name for stage in self._stages[1:] for named in stage)
        if expensive and self._is_usual:
            more = (
                f", and up to {format_seconds(sum(expensive))} more for {names} if they still have a chance"
            )
        else:
            cheap, more = cheap + sum(expensive), ""
        say(f"This takes roughly {format_seconds(cheap + measuring)}{more}.")


def _with_our_kernel(candidate: Candidate) -> Candidate:
    is_packable = not candidate.our_kernel and suits(candidate.variants[-1], "packed")
    return replace(candidate, our_kernel="packed") if is_packable else candidate
