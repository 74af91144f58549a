"""What `recommend --dry-run` returns: estimates of the candidates, and of the work to decide among them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ovbench.bench.targets.orders import Order
from ovbench.decision import steps
from ovbench.decision.candidates import Candidates
from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.question import Question
from ovbench.reporting import columns
from ovbench.reporting.columns import Cell, Section, shown, tabulate
from ovbench.reporting.formats import text_of
from ovbench.results.fields import Keys, Row, known
from ovbench.system.console import format_bytes, format_seconds, format_time, number
from ovbench.system.machine import free_disk, this_machine

_FIGURES: dict[str, Cell] = {
    "tokens/s": shown("estimated_tokens_per_s", lambda rate: f"~{number(rate)}"),
    "first token ms": shown("estimated_ttft_ms", lambda ms: f"~{number(float(f'{ms:.2g}'), 2)}"),
    "memory": shown("estimated_memory_mb", lambda size: f"~{format_bytes(1e6 * size)}"),
    "disk": shown("estimated_disk_mb", lambda size: f"~{format_bytes(1e6 * size)}"),
    "to build": shown(
        "estimated_seconds", lambda seconds: f"~{format_seconds(seconds)}" if seconds else "built"
    ),
}


@dataclass(frozen=True)
class Preview:
    planned: list[Row]
    sentences: list[str]
    provenance: str

    best = None  # Nothing was scored.

    @property
    def rows(self) -> list[Keys]:
        return [row.flat() for row in self.planned]

    def render(self, name: str = "table") -> str:
        if name == "json":
            return json.dumps(self.rows, indent=1) + "\n"
        notes = [f"{self._name(row)}: {row.reason}" for row in self.planned if row.reason]
        if name == "html":
            from ovbench.reporting.page import Page, render_page

            first, *more = self.sentences
            title, tables = f"Estimates for {self.planned[0].model}", [self._table()]
            said: dict[str, Any] = {"findings": more, "notes": notes, "circumstances": [self.provenance]}
            return render_page(Page("estimates", title, first, tables=tables, **said))
        return text_of(name, [self._table()], [*notes, self.provenance], self.sentences)

    def _name(self, row: Row) -> str:
        has_several = any(other.model != row.model for other in self.planned)
        return f"{row.model}/" * has_several + columns.short_label(row)

    def _table(self) -> Section:
        first, models = self.planned[0], ", ".join(columns.distinct(row.model for row in self.planned))
        heading = (
            f"{models}: estimates (~) for context {first.context}, new tokens {first.new_tokens}, "
            f"batch {first.batch}"
        )
        return tabulate(heading, self.planned, {"variant": self._name}, _FIGURES)


def preview(models: Sequence[Candidates], question: Question) -> Preview:
    costs = OBJECTIVES[question.objective].estimated_costs
    rows = [row for model in models for row in _planned_rows(model, question)]
    rows.sort(key=lambda row: (0, *costs(row)) if row.estimated_ttft_ms else (1,))
    machine, when = this_machine().label, format_time(min(known(model.probed_at) for model in models))
    provenance = (
        f"The estimates come from a few synthetic blocks, timed on {when}. `--force` times them again. "
        f"They are usually within 20% of what is then measured. Machine: {machine}."
    )
    return Preview(rows, list(_sentences(rows, models, question)), provenance)


def _planned_rows(model: Candidates, question: Question) -> Iterator[Row]:
    order, request = model.order, question.request
    lengths = next(iter(request.workloads.values())).settings
    work = {key: getattr(lengths, key)[0] for key in ("context", "new_tokens", "batch")}
    for row in model.estimates:
        recipes = [named for named in order.recipes if named.name == row.variant]
        types = {name: folder for name, folder in order.gguf_types.items() if name == row.variant}
        build, why = Order(order.target, recipes, types), model.left_out.get((row.variant, row.kernel))
        yield replace(
            row,
            **work,
            model=order.target.model,
            workload="generate",
            device="cpu",
            machine=this_machine().label,
            status="planned",
            reason=f"It would be left out, as {why}." if why else row.reason,
            estimated_seconds=steps.seconds_to_build(build, request.building) if recipes or types else 0,
        )


def _sentences(rows: Sequence[Row], models: Sequence[Candidates], question: Question) -> Iterator[str]:
    yield "These are estimates. Nothing was built, and they say nothing of quality."
    if not any(row.estimated_ttft_ms and not row.reason for row in rows):
        yield "No candidate fits this machine."
        return
    plan, disk = steps.all_steps(models, question), 0.0
    for model in models:
        names = {*(named.name for named in model.to_build.recipes), *model.to_build.gguf_types}
        # ovbench's kernel has a copy of the weights, beside the variant's own.
        due = (row for row in model.estimates if row.variant in names)
        disk += sum(
            1e6 * (row.estimated_disk_mb or 0) for row in due if row.kernel == "stock" or row in model.staying
        )
    yield (
        f"To make the decision takes about {format_seconds(sum(plan.values()))}"
        + f" and {format_bytes(disk)} of disk, besides the download" * bool(disk)
        + "."
    )
    if disk > (free := free_disk(out := question.request.building.out)):
        yield f"That does not fit the disk: {format_bytes(free)} is free in {out}. Use --out on another one."
