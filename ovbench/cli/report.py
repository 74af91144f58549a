import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ovbench import api
from ovbench.cli.shared import Details, Price, Several, several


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
        Several,
        Option(
            "--filter",
            metavar="KEY=VALUE",
            help="Keep the matching rows. It also takes !=, <, <=, >, >=, lists and *.",
        ),
    ] = None,
    sort: Annotated[Several, several("Order the rows. -KEY puts the largest first.", "KEY")] = None,
    group_by: Annotated[Several, several("A table for each value.", "KEY")] = None,
    pivot: Annotated[str | None, Option(metavar="KEY", help="A column for each value.")] = None,
    value: Annotated[str, Option(metavar="KEY", help="What a pivot's cells hold.")] = "tokens_per_s",
    price: Price = None,
    details: Details = False,
    output_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="table, markdown, csv, json, html or optimum-csv.  [default: by --output, else table]",
        ),
    ] = None,
    output: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Write here instead of printing. It may repeat.")
    ] = None,
    plots: Annotated[Path | None, Option(metavar="DIR", help="Also save the page's plots here.")] = None,
    plot_format: Annotated[str, Option(metavar="FORMAT", help="png or svg.")] = "png",
) -> None:
    """Make tables or a page from saved results."""
    shaping = {"filter": conditions, "sort": sort, "group_by": group_by, "pivot": pivot, "value": value}
    saving = {"format": output_format, "output": output, "plots": plots, "plot_format": plot_format}
    options: dict[str, Any] = shaping | saving
    text = api.report(paths or "results", details=details, baseline=baseline, price=price, **options)
    sys.stdout.write("" if output else text)
