"""A model's candidates before anything is built: their estimates, and which of them cannot win."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ovbench.artifacts.artifact import Artifact, Gguf, Variants
from ovbench.artifacts.kernels.build import KernelUnavailable, find_compiler
from ovbench.bench.plan import plan_timings
from ovbench.bench.probe.probe import probe
from ovbench.bench.probe.scaling import Work, unmeasured
from ovbench.bench.request import Request
from ovbench.bench.targets.orders import Order
from ovbench.compression.to_gguf.build import expected_bytes
from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.question import UNTOUCHED, USUAL, Question
from ovbench.models.sizes import Sizes
from ovbench.reporting.columns import label
from ovbench.results.fields import Keys, Row, known
from ovbench.results.schema import LLAMA_CPP
from ovbench.system.console import format_bytes, warn
from ovbench.system.errors import InputError, OvbenchError
from ovbench.system.machine import this_machine
from ovbench.system.plan_display import PlanDisplay

SMALL_WEIGHTS = 3e8  # A model with fewer is timed as quickly as its probe.
_CLEARLY_WORSE = 1.3  # Two estimates come from the same turns, so their ratio is better than either.

Key = tuple[str, str]  # A variant or a GGUF type, and its kernel.


@dataclass(frozen=True)
class Candidates:
    order: Order
    sizes: Sizes | None
    estimates: list[Row]
    left_out: dict[Key, str]  # With the reasons.
    probed_at: str | None = None

    @property
    def staying(self) -> list[Row]:
        return [row for row in self.estimates if (row.variant, row.kernel) not in self.left_out]

    @property
    def to_build(self) -> Order:
        dropped = {name for name, _ in self.left_out} - {row.variant for row in self.staying}
        order = self.order
        folders = [folder for folder in order.target.folders if folder.absolute().name not in dropped]
        return Order(
            replace(order.target, folders=folders),
            [named for named in order.recipes if named.name not in dropped],
            {name: folder for name, folder in order.gguf_types.items() if name not in dropped},
        )


def foresee(question: Question, display: PlanDisplay) -> list[Candidates]:
    """For each model. A dry run always has a probe."""
    one_user = Request.of({**question.keywords, "workload": "generate", "users": None}, times=True)
    return [_foresee(order, question, one_user, display) for order in question.orders]


def _foresee(order: Order, question: Question, request: Request, display: PlanDisplay) -> Candidates:
    model, is_dry_run = order.target.model, question.evaluation is None
    config = next(iter(order.configs()), {})
    if not (sizes := Sizes.of(config)):
        if is_dry_run:
            raise InputError(f"The config of {model} does not give its sizes. Leave out --dry-run.")
        return Candidates(order, None, [], {})
    if is_dry_run or sizes.weights >= SMALL_WEIGHTS:
        display.begin(f"Probing {model}'s shape, ~1 min")
        try:
            rows, created = probe(order.target.source(), order.all_recipes(), request)
        except OvbenchError as error:
            if is_dry_run:
                raise
            warn(f"No candidate of {model} is left out, as their speeds could not be foreseen. {error}")
        else:
            return Candidates(order, sizes, rows, dict(_ruled_out(rows, question)), created)
    rows = list(_without_probe(order, config, request))
    return Candidates(order, sizes, rows, _never_won(rows, question))


def _never_won(rows: Sequence[Row], question: Question) -> dict[Key, str]:
    is_own_choice = question.is_usual and not question.keywords.get("kernel")
    if is_own_choice and question.objective == "decode" and any(row.variant == "w4a8" for row in rows):
        with contextlib.suppress(KernelUnavailable):
            find_compiler()
            return {("w4a8", "stock"): "it decodes more slowly than on ovbench's"}
    return {}


def _without_probe(order: Order, config: dict[str, object], request: Request) -> Iterator[Row]:
    sizes, model = known(Sizes.of(config)), order.target.model
    artifacts: list[Artifact] = [
        Variants(
            model,
            named.name,
            config,
            weight_bytes=sizes.variant_bytes(named.recipe.scheme.widths()),
            our_kernel="packed" if named.recipe.scheme.integer_bits else None,
        )
        for named in order.all_recipes()
    ]
    artifacts += [
        Gguf(model, name, config, weight_bytes=expected_bytes(sizes, name)) for name in request.building.gguf
    ]
    for planned in (planned for artifact in artifacts for planned in plan_timings(artifact, request)):
        case, weight_bytes = planned.case, known(planned.artifact.weight_bytes)
        named: Keys = {"variant": case.variant, "engine": case.engine, "kernel": case.kernel}
        yield Row(
            **named | unmeasured(Work(config, case), weight_bytes),
            weight_bits=8 * weight_bytes / sizes.weights,
        )


def _ruled_out(rows: Sequence[Row], question: Question) -> Iterator[tuple[Key, str]]:
    """It does not depend on the budget, so that the results of one decision answer for any other."""
    memory, costs = this_machine().memory_bytes, OBJECTIVES[question.objective].estimated_costs
    estimated = [row for row in rows if row.estimated_memory_mb]
    fitting = [row for row in estimated if 1e6 * known(row.estimated_memory_mb) <= memory]
    for row in (row for row in estimated if row not in fitting):
        needed = format_bytes(1e6 * known(row.estimated_memory_mb))
        reason = f"it does not fit: it would need about {needed} of this machine's {format_bytes(memory)}"
        yield (row.variant, row.kernel), f"{reason} of memory"
    ours = [row for row in fitting if row.engine != LLAMA_CPP]
    baseline = _baseline(ours, question.request.measures.baseline)
    for row in (row for row in ours if row is not baseline):
        rivals = (other for other in ours if _loses_no_more(other, row, question))
        leads = [
            (min(a / b for a, b in zip(costs(row), costs(other), strict=True)), other) for other in rivals
        ]
        lead, best = max(leads, key=lambda pair: pair[0], default=(0, row))
        if lead >= _CLEARLY_WORSE:
            better = "needs less memory" if question.objective == "memory" else "is faster"
            yield (row.variant, row.kernel), f"{label(best)} {better}, by an estimated {lead:.1f} times"


def _baseline(rows: Sequence[Row], named: str | None) -> Row | None:
    return max(
        (row for row in rows if row.kernel == "stock"),
        key=lambda row: (
            row.variant.lower() == str(named).lower(),
            row.weight_bits or 0,
            -(row.sparsity or 0),
        ),
        default=None,
    )


def _loses_no_more(row: Row, other: Row, question: Question) -> bool:
    """In quality. What the user has named is always measured."""
    if row.variant == other.variant:
        return not question.keywords.get("kernel")
    order = (*UNTOUCHED, *USUAL)
    are_usual = question.is_usual and {row.variant, other.variant} <= set(order)
    return are_usual and order.index(row.variant) < order.index(other.variant)
