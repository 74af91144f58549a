"""All that `run` and `eval` can refuse before anything is built."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ovbench.artifacts.artifact import Artifact, Checkpoint, Gguf, Variants
from ovbench.bench.plan import plan_scores, plan_timings
from ovbench.bench.request import Request
from ovbench.bench.scoring.scoring import Evaluation
from ovbench.bench.targets.ggufs import gguf_files, given_files, missing_types
from ovbench.bench.targets.orders import Order, asked_recipes, order_for
from ovbench.bench.targets.target import resolve_targets
from ovbench.compression.settings import Building
from ovbench.system.errors import InputError, require_choice


def check_request(
    references: Sequence[str],
    request: Request,
    recipes: Mapping[str, Sequence[str]] | None = None,
    *,
    brought: Mapping[str, Artifact] = {},
) -> tuple[list[Order], list[Gguf], Evaluation | None]:
    """Returns what must be built, the GGUF files that were given, and the scoring.

    With `recipes`, each reference has its own.
    """
    if not references:
        raise InputError(
            "Give a TARGET: a variant, a model folder or a source. `ovbench list` shows what is here."
        )
    if brought and (request.scores_text or request.tasks.tasks):
        raise InputError(f"{next(iter(brought))} cannot be scored. Leave out the flags of `eval`.")
    building, paths = request.building, {name: gguf_files(name) for name in references if name not in brought}
    usual = {reference: building.recipe for reference, found in paths.items() if not found}
    orders = _orders(recipes or usual, request)
    is_named = building.gguf and not request.measures.engine  # --engine llama.cpp brings its usual types.
    if not orders and (building.recipe or building.set or building.source_overrides or is_named):
        raise InputError(
            f"{references[0]} is {'no source' if brought else 'a GGUF file already'}. "
            "With --recipe, --gguf, --set or --synthetic, give a source."
        )
    taken = {(order.target.model, name) for order in orders for name in building.gguf}
    files = list(given_files((path for found in paths.values() for path in found), taken).values())
    for order in orders:
        _require_runnable(order, request)
        _require_out_to_hold(order, building)
    if request.measures.baseline and (request.runs(Variants) or building.gguf or files):
        given = (artifact.name for artifact in (*files, *brought.values()))
        require_choice("baseline", request.measures.baseline, {*_names(orders, request), *given})
    if not (request.scores_text or request.tasks.tasks):
        return orders, files, None
    builds = request.runs(Variants)
    synthetic = [
        *(
            order.target.reference
            for order in orders
            if (order.is_synthetic() if builds else order.target.source().synthetic)
        ),
        *(file.file.path for file in files if file.file and file.synthetic),
    ]
    if synthetic:
        raise InputError(
            f"{synthetic[0]} has synthetic weights, whose quality means nothing. Score a real checkpoint."
        )
    calibrates = any(
        order.gguf_types or any(named.recipe.needs_text for named in order.recipes) for order in orders
    )
    if building.calibration_is_implied and not calibrates:  # Then no chat need be held back for it.
        request = replace(request, building=building.model_copy(update={"calibration": None}))
    evaluation = request.start_evaluation()
    if evaluation.cutter:
        evaluation.cutter.model_folders = {order.target.model_folder for order in orders}
    for target in (order.target for order in orders if order.recipes or order.gguf_types):
        evaluation.check_text(target.source())
    return orders, files, evaluation


def _orders(recipes: Mapping[str, Sequence[str]], request: Request) -> list[Order]:
    building = request.building
    targets = resolve_targets(recipes, building.out, building.source_overrides)
    # These come first: where a file must be made, the variants are then held against its source too.
    missing = {
        target.model_folder.resolve(): missing_types(target, building.gguf, building) for target in targets
    }
    return [
        replace(
            order_for(target, asked, building) if request.runs(Variants) else Order(target, []),
            gguf_types=missing.pop(target.model_folder.resolve(), {}),
        )
        for target, asked in zip(targets, asked_recipes(targets, building) if targets else (), strict=True)
    ]


def _require_out_to_hold(order: Order, building: Building) -> None:
    folder, is_given = order.target.model_folder, "out" in building.model_fields_set
    if is_given and (order.recipes or order.gguf_types) and folder.parent.resolve() != building.out.resolve():
        raise InputError(
            f"{order.target.reference} is a model folder, so its variants are built there, and not in "
            f"--out {building.out}. Leave out --out, or give the model's checkpoint or card."
        )


def _require_runnable(order: Order, request: Request) -> None:
    target = order.target
    if target.hybrids and not request.times:
        hybrid = next(iter(target.hybrids))
        raise InputError(f"{hybrid} is a hybrid, which only `run` can time. Score its two variants.")
    configs = order.configs() if request.runs(Variants) else []
    artifacts: list[Artifact] = [Variants(target.model, "", config) for config in configs]
    artifacts += [Gguf(target.model, "", target.source().config)] if order.gguf_types else []
    for planned in (planned for artifact in artifacts for planned in plan_timings(artifact, request)):
        if not planned.case.runtime.data_shape:  # That sets the context, once the graph is known.
            planned.require_within_limit()


def _names(orders: Sequence[Order], request: Request) -> Iterator[str]:
    for order in orders:
        yield from order.target.names if request.runs(Variants) else ()
        yield from request.building.gguf
        itself = Checkpoint(order.target.model, "", {}, recipes=request.building.recipe)
        yield from (planned.case.variant for planned in plan_scores(itself, request))
