import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from ovbench import api
from ovbench.cli.shared import Price


def command(
    flags: Context,
    targets: Annotated[
        list[str],
        Argument(metavar="TARGET...", help="Sources, model folders or variants. The first is the reference."),
    ],
    dry_run: Annotated[
        bool, Option("--dry-run", help="Build nothing, and estimate speeds, memory and time in a minute.")
    ] = False,
    objective: Annotated[
        str | None, Option(metavar="GOAL", help="decode, prefill, capacity or memory.  [default: decode]")
    ] = None,
    price: Price = None,
    output_format: Annotated[
        str | None,
        Option(
            "--format",
            metavar="FORMAT",
            help="table, markdown, html or json.  [default: by --output, else table]",
        ),
    ] = None,
    output: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Write the decision here, and print it as a table. It may repeat."),
    ] = None,
) -> None:
    """Say which variant to deploy, within a quality budget.

    The budget is --max-perplexity-increase, 5% unless you give it. Without --recipe, it tries int8 and w4a8,
    and w8a8 where prompts or many users count. --gguf adds llama.cpp.
    """
    decision = api.recommend(
        targets,
        dry_run=dry_run,
        objective=objective,
        price=price,
        format=output_format,
        output=output,
        **flags.obj,
    )
    sys.stdout.write(decision.render("table" if output else (output_format or "table").lower()))
    if not (decision.best or dry_run):
        raise Exit(1)
