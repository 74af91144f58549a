"""What `recommend` is asked: its settings checked, and the variants that each model is to have."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ovbench.artifacts.artifact import Variants
from ovbench.artifacts.manifest import read_manifest
from ovbench.artifacts.server.drafts import OFF
from ovbench.artifacts.variant import is_variant
from ovbench.bench.checking import check_request
from ovbench.bench.request import Request, require_use
from ovbench.bench.scoring.scoring import Evaluation
from ovbench.bench.scoring.settings import TaskScoring, TextScoring, budget_of
from ovbench.bench.scoring.windows import Windows
from ovbench.bench.targets.drafts import draft_orders
from ovbench.bench.targets.ggufs import gguf_files
from ovbench.bench.targets.orders import Order
from ovbench.bench.targets.target import Target, resolve_target
from ovbench.compression.settings import Building
from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.traffic import Traffic, settings_for, traffic_of
from ovbench.engines.genai.drafting import DraftSettings
from ovbench.models.cards import card_name, find_card, read_card
from ovbench.models.sizes import Sizes, cache_bytes
from ovbench.models.source import Source
from ovbench.results.budget import Budget
from ovbench.results.schema import AUTO_USERS
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.machine import this_machine
from ovbench.system.settings import as_list, flag_name
from ovbench.text.builtin import BUILTIN
from ovbench.text.prompts import load_prompts

UNTOUCHED = ("fp32", "fp16", "bf16", "keep")
USUAL = ("int8", "w8a8", "w4a8")  # Each loses more than the one before.
_FOR_PRODUCTS = "w8a8"  # It reads as many bytes as int8, so it gains only where the products take the time.
_MOST_SEQUENCES_THAT_WAIT_FOR_MEMORY = 4
_HALF_FLOATS = {"bfloat16": "bf16", "float16": "fp16"}
SINGLE = (
    "context", "new_tokens", "batch", "threads", "sockets", "streams", "engine", "workload",
)  # fmt: skip
_LEAST_TIMING_SECONDS, _TIMING_SECONDS_A_WEIGHT = 100, 2.5e-7
_LEAST_CONTEXT_FOR_U8 = 1024
_BITS_OF_THE_SMALLEST = 5
_TELLING_CACHE_SHARE = {"decode": 1 / 4, "capacity": 1 / 4, "memory": 1 / 10}  # Of the smallest weights.


@dataclass(frozen=True)
class Question:
    objective: str
    keywords: Mapping[str, Any]
    request: Request
    orders: list[Order]  # One for each model. The first is the reference.
    evaluation: Evaluation | None  # A dry run has none.
    traffic: Traffic | None  # Of the user's chats.
    windows: Windows | None  # Of the first model, if its source is at hand.
    drafts: DraftSettings  # They are tried for the winner alone.
    draft_orders: list[Order]
    further_caches: Sequence[str] = ()  # The compressed candidates are tried with these too.
    lacks_text_for_u8: bool = False
    prompts: str | None = None

    @property
    def budget(self) -> Budget:
        return budget_of(self.request.text, self.request.tasks)

    def with_cache(self, cache: str) -> Request:
        return replace(
            Request.of({**self.keywords, "kv_dtype": cache}, times=True), schedule=self.request.schedule
        )

    @property
    def tries_drafts(self) -> bool:
        return self.objective == "decode" and self.drafts.draft != (OFF,)

    @property
    def is_usual(self) -> bool:
        """Whether ovbench chose the recipes, and so may leave some out."""
        return not self.keywords.get("recipe")

    @property
    def scores_in_stages(self) -> bool:
        """Models are compared on all of the text, and so is a number of windows that was asked for."""
        return len(self.orders) == 1 and not self.request.text.windows


def ask(references: Sequence[str], objective: str, keywords: Mapping[str, Any], *, dry_run: bool) -> Question:
    """Refuses all that it can, before anything is built."""
    drafts, prompts = DraftSettings.take(keywords), keywords.get("prompts")
    if objective != "decode" and drafts.is_drafting:
        raise InputError(
            "A decision tries drafts for --objective decode. For a load, use `ovbench run --draft`."
        )
    for_drafts = ("draft", "draft_tokens", *["prompts"] * (objective == "decode"))
    keywords = _with_workload(
        references, objective, {name: value for name, value in keywords.items() if name not in for_drafts}
    )
    if prompts:
        load_prompts(str(prompts))
    if dry_run and _has_card_without_weights(references, Building.take(keywords).out):
        keywords["synthetic"] = True
    caches = as_list(keywords.get("kv_dtype"))
    require_use(keywords, request := Request.of(keywords, times=True))
    source = _first_source(references, request.building)
    if traffic := traffic_of(keywords["data"], request.building, source) if source else None:
        assert source
        keywords = settings_for(traffic, keywords, request.building, source) | keywords
    keywords |= {"kv_dtype": caches[0]} if caches else {}
    request = Request.of(keywords, times=True)
    if not request.runs(Variants):
        raise InputError(
            "`recommend` chooses among OpenVINO's variants. Leave out --engine, or add llama.cpp with --gguf."
        )
    recipes = {reference: _recipes_for(reference, objective, request) for reference in references}
    checked = request
    if dry_run:
        without_scores = request.measures.model_copy(update={"eval": False})
        checked = replace(request, text=TextScoring(), tasks=TaskScoring(), measures=without_scores)
    orders, _, evaluation = check_request(references, checked, recipes)
    orders = _by_model(orders)
    for order in orders:
        _require_scorable(order)
    if "time_budget" not in keywords and objective in ("decode", "memory"):
        request = replace(request, schedule=request.schedule.model_copy(update=_time_budget(orders, request)))
    windows = evaluation.check_text(source) if evaluation and source else None
    question = Question(
        objective,
        keywords,
        request,
        orders,
        evaluation,
        traffic,
        windows,
        drafts,
        draft_orders(drafts.draft_models, orders, request.building),
        caches[1:],
        prompts=prompts,
    )
    if not caches and source and (context := _context_for_u8(question, source)):
        is_scored = not windows or windows.longest >= context
        return replace(question, further_caches=["u8"] * is_scored, lacks_text_for_u8=not is_scored)
    return question


def _first_source(references: Sequence[str], building: Building) -> Source | None:
    with contextlib.suppress(OvbenchError):  # Variants are measured also when their source is gone.
        for reference in references[:1]:
            recipes = () if is_variant(Path(reference).expanduser()) else building.recipe or USUAL
            return resolve_target(reference, recipes, building.out, building.source_overrides).source()
    return None


def _context_for_u8(question: Question, source: Source) -> int | None:
    """The timed context, if its cache is large enough beside the weights that a u8 one could win."""
    lengths, sizes = next(iter(question.request.workloads.values())).settings, Sizes.of(source.config)
    context = (
        question.traffic.prompt
        if question.traffic and "context" not in question.keywords
        else lengths.context[0]
    )
    share = _TELLING_CACHE_SHARE.get(question.objective)
    if not (share and sizes and context >= _LEAST_CONTEXT_FOR_U8) or question.keywords.get("load_config"):
        return None
    cache = cache_bytes(sizes.cached_values, context * lengths.batch[0], "f16")
    return context if cache >= share * sizes.active_weights * _BITS_OF_THE_SMALLEST / 8 else None


def _with_workload(references: Sequence[str], objective: str, keywords: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {name: value for name, value in keywords.items() if value not in (None, [], ())}
    for reference in filter(gguf_files, references):
        raise InputError(
            f"{reference} is a GGUF file. Give its source with --gguf, or use `ovbench run --eval`."
        )
    for name in (name for name in SINGLE if len(as_list(keywords.get(name))) > 1):
        raise InputError(f"A decision is for one {flag_name(name)}. Give one, or use `ovbench run`.")
    workload = OBJECTIVES[objective].workload
    if keywords.get("rate") or str(*as_list(keywords.get("users") or AUTO_USERS)[-1:]).lower() != AUTO_USERS:
        raise InputError(
            "`recommend --objective capacity` finds the users itself. For a fixed load, use `ovbench run`."
        )
    if as_list(keywords.get("workload") or workload) != [workload]:
        raise InputError(f"--objective {objective} times the workload {workload}. Leave out --workload.")
    users = {"users": AUTO_USERS} if workload == "serve" else {}
    return {"seconds": 1, "data": BUILTIN, **keywords, "workload": workload, "eval": True, **users}


def _has_card_without_weights(references: Sequence[str], models: Path) -> bool:
    """Its config then does for a dry run, and the Hub is not asked."""
    cards = filter(None, (find_card(reference, models) for reference in references))
    return any(
        read_card(card).config
        and all(made.synthetic for made in Target("", models / card_name(card), []).made_from())
        for card in cards
    )


def _recipes_for(reference: str, objective: str, request: Request) -> tuple[str, ...]:
    """A variant's folder is a candidate as it is."""
    building, baseline = request.building, request.measures.baseline
    if is_variant(Path(reference).expanduser()):
        return ()
    (batch,) = next(iter(request.workloads.values())).settings.batch
    multiplies = objective in ("prefill", "capacity") or batch > _MOST_SEQUENCES_THAT_WAIT_FOR_MEMORY
    recipes = building.recipe or tuple(name for name in USUAL if multiplies or name != _FOR_PRODUCTS)
    if set(recipes) & set(UNTOUCHED) or (baseline and baseline.lower() not in UNTOUCHED):
        return recipes
    source = resolve_target(reference, recipes, building.out, building.source_overrides).source()
    return (baseline or _untouched_recipe(source), *recipes)


def _untouched_recipe(source: Source) -> str:
    """What would be deployed without ovbench. OpenVINO's exporter keeps a checkpoint's 16-bit floats."""
    if source.is_quantized():
        return "keep"
    sizes = Sizes.of(source.config)
    is_large = sizes and 16 * sizes.weights > this_machine().memory_bytes
    stored = str(source.config.get("dtype") or source.config.get("torch_dtype"))
    return _HALF_FLOATS.get(stored, "fp16" if is_large else "fp32")


def _by_model(orders: Sequence[Order]) -> list[Order]:
    models: dict[Path, Order] = {}
    for order in orders:
        first = models.setdefault(place := order.target.model_folder.resolve(), order)
        folders = {folder.resolve(): folder for folder in (*first.target.folders, *order.target.folders)}
        recipes = {named.name: named for named in (*first.recipes, *order.recipes)}
        target = replace(first.target, folders=list(folders.values()))
        models[place] = replace(first, target=target, recipes=list(recipes.values()))
    return list(models.values())


def _require_scorable(order: Order) -> None:
    for hybrid in order.target.hybrids:
        raise InputError(f"{hybrid} is a hybrid, which cannot be scored. Time it with `ovbench run`.")
    rebuilt = {named.name for named in order.recipes}
    kept = (folder for folder in order.target.folders if folder.name not in rebuilt)
    sources = {manifest.source.sha256: folder for folder in kept if (manifest := read_manifest(folder))}
    if len(sources) > 1:
        raise InputError(
            "{} and {} were built from different weights. Give the checkpoint, with --force.".format(
                *sources.values()
            )
        )


def _time_budget(orders: Sequence[Order], request: Request) -> dict[str, float]:
    """The usual one would go to more and more prompts, which do not decide."""
    every = filter(None, (Sizes.of(config) for order in orders for config in order.configs()[:1]))
    wanted = max(
        _LEAST_TIMING_SECONDS, round(_TIMING_SECONDS_A_WEIGHT * sum(sizes.weights for sizes in every))
    )
    schedule = request.schedule
    return {} if schedule.precision else {"time_budget": min(wanted, schedule.time_budget)}
