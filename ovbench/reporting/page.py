"""The report as one HTML page that needs no network."""

import base64
import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from markupsafe import Markup, escape

from ovbench.reporting.columns import Section, label
from ovbench.reporting.markdown import CODE_SPAN
from ovbench.reporting.plots import INK, draw_plots
from ovbench.reporting.templates import asset, template
from ovbench.results.fields import Row
from ovbench.system.console import printable
from ovbench.system.errors import InputError
from ovbench.system.files import read_text

_MOST_SCRIPTS = 500


def render_page(
    rows: Sequence[Row],
    findings: Sequence[str],
    tables: Sequence[Section],
    notes: Sequence[str],
    circumstances: Sequence[str],
    commands: Mapping[str, str | None] | None = None,
) -> str:
    """With `commands`, each under its title, it is the page of a decision, whose first finding leads."""
    code = asset("page.js")
    by_script = {row.script: row for row in rows if row.script}
    return template("page.html").render(
        findings=list(map(_sentence, findings)),
        is_decision=commands is not None,
        commands={title: command for title, command in (commands or {}).items() if command},
        plots=[
            (plot, _inline(plot.content, plot.name)) for plot in draw_plots(rows, "svg", transparent=True)
        ],
        tables=[(table, zip(*(column.cells for column in table.columns), strict=True)) for table in tables],
        circumstances=list(map(_sentence, circumstances)),
        notes=list(map(_sentence, notes)),
        scripts=[(_title(row), path, _script(path)) for path, row in list(by_script.items())[:_MOST_SCRIPTS]],
        scripts_left_out=max(0, len(by_script) - _MOST_SCRIPTS),
        style=Markup(asset("page.css")),
        code=Markup(code),
        code_hash=base64.b64encode(hashlib.sha256(code.encode()).digest()).decode(),
    )


def _sentence(text: str) -> Markup:
    return Markup(CODE_SPAN.sub(r"<code>\1</code>", str(escape(printable(text)))))


def _inline(svg: bytes, name: str) -> Markup:
    """matplotlib has escaped the names in it."""
    text = svg.decode()
    return Markup(
        re.sub(r'(<g id=")', rf"\1{name}-", text[text.index("<svg") :]).replace(INK, "currentColor")
    )


def _title(row: Row) -> str:
    sizes = "".join(f", {key} {row.get(key)}" for key in ("context", "users", "rate") if row.get(key))
    return f"{row.model} / {label(row)}: {row.workload}{sizes}, {row.engine}"


def _script(path: str) -> str | None:
    try:
        return None if Path(path).is_symlink() else read_text(Path(path))
    except InputError:
        return None
