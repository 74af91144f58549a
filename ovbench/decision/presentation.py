"""A decision as text, Markdown or a page. All three show the same sentences, table, terms and notes."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ovbench.decision.objectives import OBJECTIVES
from ovbench.decision.recommendation import Recommendation, at_baselines_pace
from ovbench.decision.wording import Topic
from ovbench.reporting import columns, markdown, side_by_side
from ovbench.reporting.columns import Cell, Section, tabulate
from ovbench.reporting.footnotes import circumstances, footnotes, pressing_notes
from ovbench.reporting.layout import describe, quality_details, sections
from ovbench.reporting.serving import FLEET, SERVING, capacity_range, is_at_capacity
from ovbench.reporting.terms import terms_of
from ovbench.results.fields import Row
from ovbench.results.schema import LLAMA_CPP, quantized
from ovbench.system.terminal import fitting, terminal_table, wrap

_MOST_LINES = 12  # Of the table in Markdown, which must fit a ticket.
_VERDICTS = ("deploy", "ok", "unclear", "rejected")
# A phone shows only the first columns.
_LEADING = {
    "decode": ("tokens/s", "perplexity", "decode gain", "KL"),
    "prefill": ("prefill ms", "perplexity", "prefill gain", "KL"),
    "capacity": ("capacity", "perplexity", "machines", "KL"),
    "memory": ("memory", "perplexity", "tokens/s", "KL"),
}
_SPARE = ("prefill ms", "memory", "active", "top 1")
_EXPORTING, _REPEATING = "To export it:", "To repeat this:"


class Facts(NamedTuple):
    export_command: str | None
    command: str
    provenance: str


@dataclass
class Presentation:
    found: Recommendation
    measured: list[Row]
    objective: str
    facts: Facts

    def render(self, name: str) -> str:
        return {"html": self._page, "markdown": self._markdown}.get(name, self._text)()

    def _text(self) -> str:
        headline, topics = self._said
        parts = ["\n".join(map(wrap, headline))]
        parts += [
            f"{topic}\n" + "\n".join(wrap(f"- {text}") for text in texts) for topic, texts in topics.items()
        ]
        parts += [f"{_EXPORTING}\n  {self.facts.export_command}"] if self.facts.export_command else []
        parts.append(f"{wrap(self._table.heading)}\n{terminal_table(self._table.columns)}")
        terms = terms_of([replace(self._table, columns=fitting(self._table.columns))], self.found.ranked)
        legend = [f"{term}: {meaning}." for term, meaning in terms]
        closing = (legend, [*self._pressing_notes, *self._circumstances])
        return markdown.document(*parts, *("\n".join(map(wrap, lines)) for lines in closing))

    def _markdown(self) -> str:
        (first, *more), topics = self._said
        exporting = self.facts.export_command
        return markdown.document(
            f"## {markdown.escaped(first)}",
            *map(markdown.prose, more),
            "\n".join(f"- **{topic}.** {markdown.prose(' '.join(texts))}" for topic, texts in topics.items()),
            *([f"{_EXPORTING}\n\n{markdown.code(exporting)}"] if exporting else []),
            markdown.table(Section("", [column.first(_MOST_LINES) for column in self._table.columns])),
            " ".join(
                f"*{markdown.escaped(term)}*: {markdown.escaped(meaning)}." for term, meaning in self._terms
            ),
            markdown.bullets(self._pressing_notes),
            markdown.prose(" ".join([f"{self._table.heading}.", *self._circumstances, _REPEATING])),
            markdown.code(self.facts.command),
        )

    def _page(self) -> str:
        from ovbench.reporting.budget_plot import budget_plot
        from ovbench.reporting.page import Page, render_page
        from ovbench.reporting.plots import draw_plots

        (first, *more), topics = self._said
        rows, found = _as_one_model(self.measured), self.found
        points = [(row, self._name(row), found.verdict_on(row)) for row in found.ranked]
        details = [section for section in sections(rows, details=True) if section.is_detail]
        plots, left_out = draw_plots(
            rows, "svg", transparent=True, chosen=[found.winner] if found.winner else []
        )
        return render_page(
            Page(
                kind="decision",
                title=first.removesuffix("."),
                headline=first,
                findings=more,
                topics=topics,
                commands={_EXPORTING: self.facts.export_command},
                main_plot=budget_plot(points, *OBJECTIVES[self.objective].axis),
                tables=[
                    self._table,
                    *(replace(table, is_detail=True) for table in quality_details(found.ranked)),
                    *details,
                ],
                terms=self._terms,
                plots=plots,
                notes=[*footnotes(self._noted), *left_out],
                circumstances=self._circumstances,
                command=self.facts.command,
                rows=rows,
            )
        )

    @property
    def _said(self) -> tuple[list[str], dict[str, list[str]]]:
        topics = self.found.topics
        return topics.pop(Topic.HEADLINE), {topic.value: texts for topic, texts in topics.items()}

    @property
    def _circumstances(self) -> list[str]:
        return [self.facts.provenance, *circumstances(self.measured)]

    @property
    def _terms(self) -> list[tuple[str, str]]:
        return terms_of([self._table], self.found.ranked)

    @property
    def _pressing_notes(self) -> list[str]:
        return pressing_notes(self._noted, "`ovbench report --details` shows")

    @property
    def _noted(self) -> list[Row]:
        """Without what the sentences say."""
        said = " ".join(self.found.sentences)

        def unsaid(lines: str | None) -> str:
            return "\n".join(line for line in (lines or "").splitlines() if line not in said)

        return [
            replace(row, notes=unsaid(row.notes), warnings=unsaid(row.warnings))
            for row in _as_one_model(self.measured)
            if row.capacity is None or is_at_capacity(row)
        ]

    @cached_property
    def _timed(self) -> list[Row]:
        return [
            row for row in self.measured if row.workload and (row.capacity is None or is_at_capacity(row))
        ]

    def _name(self, row: Row) -> str:
        caches_differ = len({row.kv_dtype for row in self._timed if row.engine != LLAMA_CPP}) > 1
        return columns.short_label(row) + f", KV {row.kv_dtype}" * (
            caches_differ and bool(quantized(row.kv_dtype))
        )

    @cached_property
    def _table(self) -> Section:
        """The winner comes first, and the rejected last."""
        found = self.found
        lines = {line.result: line for line in side_by_side.lines_of(at_baselines_pace(self._timed))}
        ranked = sorted(found.ranked, key=lambda row: _VERDICTS.index(found.verdict_on(row)))
        shown = [
            replace(row, degraded=None)
            for row in (*(lines.pop(row.result, row) for row in ranked), *lines.values())
        ]
        heading, _ = describe(_as_one_model(self._timed or self.measured), machines_differ=False)
        speed = side_by_side.SPEED
        if any(row.capacity is not None for row in shown):
            of_load = {title: SERVING[title] for title in ("tokens/s", "TTFT ms", "TPOT ms", "cost of 1M")}
            speed = {
                title: _if_served(cell) for title, cell in ({"capacity": capacity_range} | of_load).items()
            } | FLEET
        texts = columns.distinct(columns.protocol(row) for row in self.measured if row.text)
        figures, leading = (
            speed | side_by_side.SIZE | side_by_side.quality(shown, texts),
            _LEADING[self.objective],
        )
        names: dict[str, Cell] = {
            "variant": self._name,
            "verdict": lambda row: found.verdict_on(row) if row.status == "ok" else row.status,
        }
        table = tabulate(
            heading, shown, names, {title: figures[title] for title in leading if title in figures} | figures
        )
        spare = [
            replace(column, dispensable=column.title in _SPARE and column.title not in leading)
            for column in table.columns
        ]
        return replace(table, columns=spare, has_winner=bool(found.winner))


def _as_one_model(rows: list[Row]) -> list[Row]:
    """So that they share their tables and plots. None is marked degraded, as the verdicts say that."""
    models = ", ".join(columns.distinct(row.model for row in rows))
    return [replace(row, model=models, degraded=None) for row in rows]


def _if_served(cell: Cell) -> Cell:
    return lambda row: cell(row) if row.phase == "serve" else None
