"""The work of `recommend`: build and score the candidates, cheap ones first, and time those that stay in."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ovbench.artifacts.artifact import Artifact, Variants
from ovbench.artifacts.graph_set import suits
from ovbench.artifacts.manifest import read_manifest
from ovbench.bench.checking import check_request
from ovbench.bench.executor import Executor, executing
from ovbench.bench.request import Request, require_use
from ovbench.bench.running import scores_of, timings_of
from ovbench.bench.scoring.scoring import Evaluation
from ovbench.bench.scoring.settings import TaskScoring
from ovbench.bench.targets.ggufs import gguf_files, made_files
from ovbench.bench.targets.orders import Order
from ovbench.bench.targets.target import resolve_target
from ovbench.compression.duration import build_seconds
from ovbench.compression.recipe.loading import NamedRecipe
from ovbench.decision import candidates
from ovbench.decision.objectives import OBJECTIVES
from ovbench.models.sizes import Sizes
from ovbench.results.rows import make_rows
from ovbench.results.schema import AUTO_USERS
from ovbench.results.store import Record
from ovbench.system.console import format_seconds, say, warn
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.settings import as_list, flag_name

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
    with executing(("recommend", target, objective, keywords), request, reuses_timings=True) as executor:
        search = _Search(order, request, executor, is_usual=not keywords.get("recipe"))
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
    if not request.runs(Variants):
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
    def __init__(self, order: Order, request: Request, executor: Executor, *, is_usual: bool) -> None:
        self._order, self._request, self._executor, self._is_usual = order, request, executor, is_usual
        self._budget = request.text.max_perplexity_increase or 0
        self._built: list[Artifact] = []
        self._stages = candidates.in_stages(order.recipes)
        self.records: list[Record] = []
        self.untried: dict[str, str] = {}

    def score(self, evaluation: Evaluation) -> None:
        request, target = self._request, self._order.target
        self._announce()
        missing = {named.name for named in self._order.recipes}
        for index, stage in enumerate(self._stages):
            names = self._build(stage) | (set() if index else set(target.names) - missing)
            folders = [folder for folder in target.folders if folder.absolute().name in names]
            variants = replace(target, folders=folders, hybrids={}).variants(self._executor)
            new: list[Artifact] = list(map(_with_our_kernel, variants))
            if not index:
                replace(self._order, recipes=[]).build(request.building)
                new += made_files(target, request.building.gguf, request.building, self._executor)
            self._built += new
            self.records += self._executor.measure(scores=scores_of(new, request, evaluation))

    def time(self, on_tasks: Evaluation | None) -> None:
        request, scores = self._request, make_rows(self.records)
        out = {(row.variant, row.kernel) for row in scores if candidates.is_clearly_out(row, self._budget)}
        baseline = (request.measures.baseline or request.building.recipe[0]).lower()
        planned = [
            case
            for case in timings_of(self._built, request)
            if (case.case.variant, case.case.kernel) not in out
            or (case.case.variant.lower(), case.case.kernel) == (baseline, "stock")
        ]
        staying = [artifact for artifact in self._built if any(case.artifact is artifact for case in planned)]
        measured = self._executor.measure(planned, scores_of(staying, request, on_tasks))
        # Scores stand beside the timings of their run, and here they may come from several.
        self.records = [
            Record(record.path, record.result.model_copy(update={"run": measured[0].result.run}))
            for record in (*self.records, *measured)
        ]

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
        each = _TIMING_SECONDS[next(iter(request.workloads))] * max(1, sizes.active_weights / 5e8)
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


def _with_our_kernel(variants: Variants) -> Variants:
    is_packable = not variants.our_kernel and suits(variants.parts[-1], "packed")
    return replace(variants, our_kernel="packed") if is_packable else variants
