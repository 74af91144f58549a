"""All that `run` and `eval` can refuse before anything is built."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ovbench.bench.plan import plan_cases
from ovbench.bench.request import Request
from ovbench.compression.settings import Building
from ovbench.engines.base import Candidate
from ovbench.errors import InputError, require_choice
from ovbench.evaluation.scoring import Evaluation
from ovbench.targets.ggufs import file_candidates, gguf_files, missing_types
from ovbench.targets.orders import Order, asked_recipes, order_for
from ovbench.targets.target import resolve_targets


def check_request(
    references: Sequence[str], request: Request
) -> tuple[list[Order], list[Candidate], Evaluation | None]:
    """Returns what must be built, the GGUF files that were given, and the scoring."""
    if not references:
        raise InputError(
            "Give a TARGET: a variant, a model folder or a source. `ovbench list` shows what is here."
        )
    building, paths = request.building, {reference: gguf_files(reference) for reference in references}
    orders = _orders([reference for reference in references if not paths[reference]], request)
    is_named = building.gguf and not request.measures.engine  # --engine llama.cpp brings its usual types.
    if not orders and (building.recipe or building.set or building.source_overrides or is_named):
        raise InputError(
            f"{references[0]} is a GGUF file already. "
            "With --recipe, --gguf, --set or --synthetic, give a source."
        )
    taken = {(order.target.model, name) for order in orders for name in building.gguf}
    files = list(file_candidates((path for found in paths.values() for path in found), taken).values())
    for order in orders:
        _require_runnable(order, request)
        _require_out_to_hold(order, building)
    if request.measures.baseline and (request.engines_for("variants") or building.gguf or files):
        require_choice(
            "baseline", request.measures.baseline, {*_names(orders, request), *(file.name for file in files)}
        )
    if not (request.scores_text or request.tasks.tasks):
        return orders, files, None
    builds = request.engines_for("variants")
    synthetic = [
        *(
            order.target.reference
            for order in orders
            if (order.is_synthetic() if builds else order.target.source().synthetic)
        ),
        *(file.gguf.path for file in files if file.gguf and file.synthetic),
    ]
    if synthetic:
        raise InputError(
            f"{synthetic[0]} has synthetic weights, whose quality means nothing. Score a real checkpoint."
        )
    evaluation = request.start_evaluation()
    for target in (order.target for order in orders if order.recipes or order.gguf_types):
        evaluation.check_text(target.source(), target.model_folder)
    return orders, files, evaluation


def _orders(references: Sequence[str], request: Request) -> list[Order]:
    building = request.building
    targets = resolve_targets(references, building.recipe, building.out, building.source_overrides)
    # These come first: where a file must be made, the variants are then held against its source too.
    missing = {
        target.model_folder.resolve(): missing_types(target, building.gguf, building) for target in targets
    }
    return [
        replace(
            order_for(target, asked, building) if request.engines_for("variants") else Order(target, []),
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
    target, engines = order.target, request.engines_for("variants")
    if target.hybrids and not request.times:
        hybrid = next(iter(target.hybrids))
        raise InputError(f"{hybrid} is a hybrid, which only `run` can time. Score its two variants.")
    configs = [(config, engines) for config in (order.configs() if engines else ())]
    configs += [(target.source().config, [request.gguf_engine])] if order.gguf_types else []
    for config, weights in configs if request.times else ():
        for planned in plan_cases(Candidate(target.model, "", config), weights, request.workloads):
            if not planned.case.data_shape:  # That sets the context, once the graph is known.
                planned.require_within_limit()


def _names(orders: Sequence[Order], request: Request) -> Iterator[str]:
    for order in orders:
        yield from order.target.names if request.engines_for("variants") else ()
        yield from request.building.gguf
        itself = Candidate(order.target.model, "", {}, recipes=request.building.recipe)
        yield from (
            planned.case.variant for planned in plan_cases(itself, request.engines_for("source"), None)
        )
