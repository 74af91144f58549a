"""Flags and printing that several commands share."""

import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from ovbench.system.console import say
from ovbench.system.errors import CutShort


def several(text: str, metavar: str) -> Any:
    """A flag that repeats, or takes a comma-separated list."""
    return Option(help=text, metavar=f"{metavar},...", show_default=False)


Several = list[str] | None
Targets = Annotated[
    list[str],
    Argument(
        metavar="TARGET...", help="Variants, model folders, OpenVINO LLM folders, sources or GGUF files."
    ),
]
VariantFolder = Annotated[Path, Argument(metavar="VARIANT", help="A variant, or an OpenVINO LLM folder.")]
Format = Annotated[str, Option("--format", metavar="FORMAT", help="table, markdown, csv, json or html.")]
Details = Annotated[bool, Option("--details", help="Show every table and note.")]
Price = Annotated[
    Several,
    Option(metavar="[MACHINE=]AMOUNT", help="The price of an hour, for the cost of a million tokens."),
]
TableOrJson = Annotated[str, Option("--format", metavar="FORMAT", help="table or json.")]


def print_measured(
    measure: Callable[..., list[dict[str, Any]]],
    targets: list[str],
    flags: dict[str, Any],
    output_format: str,
    details: bool,
) -> None:
    """Call `run` or `evaluate` with a command's flags, and print the rows. A failed case exits 1."""
    from ovbench.bench.scoring.settings import TaskScoring, TextScoring, budget_of
    from ovbench.decision.quality_gate import not_within_budget
    from ovbench.reporting.formats import renderer
    from ovbench.results.fields import Row

    render = renderer(output_format, details=details, command=shlex.join(["ovbench", *sys.argv[1:]]))
    try:
        rows = [Row(**keys) for keys in measure(targets, **flags)]
    except CutShort as stopped:
        sys.stdout.write(render([Row(**keys) for keys in stopped.rows]) if stopped.rows else "")
        raise Exit(130) from None
    sys.stdout.write(render(rows))
    problems = list(not_within_budget(rows, budget_of(TextScoring.take(flags), TaskScoring.take(flags))))
    for problem in problems:
        say(f"error: {problem}")
    if problems or any(row.status == "failed" for row in rows):
        raise Exit(1)
