import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ovbench import api
from ovbench.cli.shared import Price, Several, several
from ovbench.system.console import say, warn


def command(
    paths: Annotated[
        list[Path] | None,
        Argument(metavar="PATH...", help="Files or folders, of ovbench or other tools.  [default: results]"),
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="VARIANT", help="Speed-ups are against this.  [default: the least compressed]"),
    ] = None,
    conditions: Annotated[
        Several, Option("--filter", metavar="KEY=VALUE", help="Also !=, <, <=, >, >=, lists and *.")
    ] = None,
    sort: Annotated[Several, several("-KEY puts the largest first.", "KEY")] = None,
    group_by: Annotated[Several, several("A table for each value.", "KEY")] = None,
    pivot: Annotated[str | None, Option(metavar="KEY", help="A column for each value.")] = None,
    value: Annotated[str, Option(metavar="KEY", help="What a pivot's cells hold.")] = "tokens_per_s",
    price: Price = None,
    output_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="table, markdown, csv, json, html or optimum-csv.  [default: by --output, else table]",
        ),
    ] = None,
    output: Annotated[Path | None, Option(metavar="FILE", help="Write here instead of printing.")] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Also save the page's plots here.")] = None,
    plot_format: Annotated[str, Option(metavar="FORMAT", help="png or svg.")] = "png",
) -> None:
    """Make tables or a page from saved results."""
    from ovbench.errors import require_choice
    from ovbench.reporting import selection
    from ovbench.reporting.formats import SUFFIXES, renderer
    from ovbench.settings import as_list
    from ovbench.system.files import write_atomically

    plot_format = require_choice("plot format", plot_format, ("png", "svg"))
    name = output_format or SUFFIXES.get(output.suffix.lower() if output else "", "table")
    render = renderer(name, as_list(group_by), (pivot, value) if pivot else None)
    rows = api.load_results(paths or ["results"], baseline=baseline)
    if output:
        _require_no_input(output, {row["result"] for row in rows})
    selection.add_costs(rows, selection.read_prices(price or ()))
    rows = selection.ordered(selection.filtered(rows, conditions or ()), as_list(sort))
    if output:
        write_atomically(output, render(rows))
        say(f"Wrote {output}.")
    else:
        sys.stdout.write(render(rows))
    if plots:
        from ovbench.reporting.plots import draw_plots

        drawn = draw_plots(rows, plot_format)
        for plot in drawn:
            write_atomically(plots / f"{plot.name}.{plot_format}", plot.content)
        say(f"Wrote {len(drawn)} plots in {plots}.") if drawn else warn("These rows have nothing to plot.")


def _require_no_input(output: Path, inputs: set[str]) -> None:
    from ovbench.errors import InputError
    from ovbench.results.store import is_result_file

    if output.is_dir() or (output.exists() and (is_result_file(output) or any(map(output.samefile, inputs)))):
        raise InputError(f"--output {output} would overwrite a folder or a result. Choose another file.")
