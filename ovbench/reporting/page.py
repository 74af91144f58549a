"""A report or a decision as one HTML page that needs no network."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from markupsafe import Markup, escape

from ovbench.reporting.columns import Section, distinct, label
from ovbench.reporting.drawing import INK, Plot
from ovbench.reporting.finding import findings
from ovbench.reporting.footnotes import circumstances, footnotes, provenance_of
from ovbench.reporting.layout import MANY_MODELS, describe
from ovbench.reporting.markdown import CODE_SPAN
from ovbench.reporting.plots import draw_plots
from ovbench.reporting.templates import asset, template
from ovbench.reporting.terms import Term, terms_of
from ovbench.results.fields import Row
from ovbench.system.console import printable
from ovbench.system.errors import InputError
from ovbench.system.files import read_text

_MOST_SCRIPTS = 500


@dataclass(frozen=True)
class Page:
    kind: str
    title: str
    headline: str
    findings: Sequence[str] = ()
    topics: Mapping[str, Sequence[str]] = field(default_factory=dict)
    commands: Mapping[str, str | None] = field(default_factory=dict)  # By their titles.
    main_plot: Plot | None = None
    tables: Sequence[Section] = ()
    terms: Sequence[Term] = ()
    plots: Sequence[Plot] = ()
    notes: Sequence[str] = ()
    circumstances: Sequence[str] = ()
    command: str | None = None  # That made it.
    rows: Sequence[Row] = ()  # For their scripts.
    has_filter: bool = False


def report_page(rows: Sequence[Row], tables: Sequence[Section], command: str | None) -> Page:
    models, found = distinct(row.model for row in rows), findings(rows)
    plots, left_out = draw_plots(rows, "svg", transparent=True)
    title = headline = ", ".join(models)
    if is_large := len(models) >= MANY_MODELS:
        measured = len({row.model for row in rows if row.status == "ok"})
        title, found = f"{len(models):,} models", []  # The first table says as much.
        headline = f"{title}, of which {measured:,} have results" if measured < len(models) else title
    elif len(found) == 1:
        headline = found.pop()
    return Page(
        kind="report",
        title=f"Benchmark of {title}",
        headline=headline,
        findings=found,
        tables=tables,
        terms=terms_of(tables),
        plots=plots,
        notes=[*footnotes(rows), *left_out],
        circumstances=[*provenance_of(rows), *circumstances(rows)],
        command=command,
        rows=rows,
        has_filter=is_large,
    )


def render_page(page: Page) -> str:
    code, by_script = asset("page.js"), {row.script: row for row in page.rows if row.script}
    kept = list(by_script)[:_MOST_SCRIPTS]
    return template("page.html").render(
        page=page,
        sentence=_sentence,
        inline=_inline,
        lines_of=lambda table: zip(*(column.cells for column in table.columns), strict=True),
        meanings=dict(page.terms),
        scripts=[(_title(by_script[path]), path, _script(path)) for path in kept],
        anchors={path: f"script-{number}" for number, path in enumerate(kept, start=1)},
        scripts_left_out=len(by_script) - len(kept),
        style=Markup(asset("page.css")),
        code=Markup(code),
        code_hash=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
    )


def _sentence(text: str) -> Markup:
    return Markup(CODE_SPAN.sub(r"<code>\1</code>", str(escape(printable(text)))))


def _inline(plot: Plot) -> Markup:
    """matplotlib has escaped the names in it."""
    text = plot.content.decode()
    return Markup(
        re.sub(r'(<g id=")', rf"\1{plot.name}-", text[text.index("<svg") :]).replace(INK, "currentColor")
    )


def _title(row: Row) -> str:
    load = "".join(f", {key} {row.get(key)}" for key in ("users", "rate") if row.get(key))
    return f"{label(row)} of {describe([row], machines_differ=False)[0]}{load}, run {row.run}"


def _script(path: str) -> str | None:
    try:
        return None if Path(path).is_symlink() else read_text(Path(path))
    except InputError:
        return None
